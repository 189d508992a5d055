// The norms on a GPU.
#pragma once

#include "norm/problem.h"

namespace tilesieve::norm::gpu {

// For a backward pass with parameter gradients.
std::size_t workspace_bytes(Pass pass, const Extent& extent);

void run(const Problem& problem, Workspace workspace, Stream stream);

}  // namespace tilesieve::norm::gpu
