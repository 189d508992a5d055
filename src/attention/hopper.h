// The Hopper back end.
#pragma once

#include "attention/problem.h"

namespace tilesieve::attention::hopper {

// The other functions take only what these accept.
bool serves(const Problem& problem);
bool serves(const Problem& problem, const Gradients& gradients);

std::size_t forward_workspace(const Problem& problem);
void forward(const Problem& problem, const Results& results, Workspace workspace, Stream stream);

std::size_t backward_workspace(const Problem& problem, const Results& results, const Gradients& gradients);
void backward(const Problem& problem, const Results& results, const Gradients& gradients, Workspace workspace,
              Stream stream);

}  // namespace tilesieve::attention::hopper
