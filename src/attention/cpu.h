// The CPU back end. Its results do not depend on the number of threads.
#pragma once

#include "attention/problem.h"

namespace tilesieve::attention::cpu {

std::size_t forward_workspace(const Problem& problem);
void forward(const Problem& problem, const Results& results, Workspace workspace);

std::size_t backward_workspace(const Problem& problem);
void backward(const Problem& problem, const Results& results, const Gradients& gradients,
              Workspace workspace);

void multiply(const WindowProduct& product);

}  // namespace tilesieve::attention::cpu
