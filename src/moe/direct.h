// The GPU's layer for a few tokens, which takes each route by itself.
#pragma once

#include <cstddef>

#include "moe/problem.h"

namespace tilesieve::moe::direct {

bool suits(const Layer& layer);

std::size_t workspace_bytes(const Layer& layer);
void forward(const Layer& layer, BFloat16Bits* out, Workspace workspace, Stream stream);

}  // namespace tilesieve::moe::direct
