// Entry points that are not public.
#pragma once

#include "moe/problem.h"
#include "tilesieve/moe.h"

namespace tilesieve::moe {

// On the layer's own back end. `forward` checks the last arguments.
std::size_t workspace_bytes(const Layer& layer);
void forward(const Layer& layer, const Tensor& out, Workspace workspace, Stream stream);

// For the benchmark: the two matrix products alone, in the workspace that experts_forward has left on a GPU.
void repeat_products(const Experts& experts, const RoutedTokens& tokens, const Tensor& out,
                     Workspace workspace, Stream stream);

}  // namespace tilesieve::moe
