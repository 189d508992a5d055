// Attention on a GPU: by the decoding kernels for a few queries, by the Hopper kernels where they serve, and
// by the warp-level ones elsewhere.
#pragma once

#include "attention/problem.h"

namespace tilesieve::attention::gpu {

std::size_t forward_workspace(const Problem& problem);
void forward(const Problem& problem, const Results& results, Workspace workspace, Stream stream);

std::size_t backward_workspace(const Problem& problem, const Results& results, const Gradients& gradients);
void backward(const Problem& problem, const Results& results, const Gradients& gradients, Workspace workspace,
              Stream stream);

void multiply(const WindowProduct& product, Stream stream);

}  // namespace tilesieve::attention::gpu
