// Attention on mma.sync, for any GPU from sm_80 up.
#pragma once

#include "attention/problem.h"
#include "attention/warp_plan.h"

namespace tilesieve::attention::warp {

// For results and gradients that are aligned as well as the inputs.
Plan forward_plan(const Problem& problem);
std::vector<Plan> backward_plans(const Problem& problem, bool deterministic);

void forward(const Problem& problem, const Results& results, Stream stream);

std::size_t backward_workspace(const Problem& problem, const Gradients& gradients);
void backward(const Problem& problem, const Results& results, const Gradients& gradients, Workspace workspace,
              Stream stream);

void multiply(const WindowProduct& product, Stream stream);

}  // namespace tilesieve::attention::warp
