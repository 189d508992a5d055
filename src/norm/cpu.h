// The norms on the CPU.
#pragma once

#include "norm/problem.h"

namespace tilesieve::norm::cpu {

// For a backward pass with parameter gradients.
std::size_t workspace_bytes(Pass pass, const Extent& extent);

void run(const Problem& problem, Workspace workspace);

}  // namespace tilesieve::norm::cpu
