// The Hopper back end. Each function throws Unsupported for a problem or a GPU that it does not serve.
#pragma once

#include "attention/problem.h"

namespace tilesieve::attention::hopper {

std::size_t forward_workspace(const Problem& problem);
void forward(const Problem& problem, const Results& results, Workspace workspace, Stream stream);

std::size_t backward_workspace(const Problem& problem, const Results& results, const Gradients& gradients);
void backward(const Problem& problem, const Results& results, const Gradients& gradients, Workspace workspace,
              Stream stream);

}  // namespace tilesieve::attention::hopper
