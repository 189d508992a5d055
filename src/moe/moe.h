// An entry point that is not public.
#pragma once

#include "tilesieve/moe.h"

namespace tilesieve::moe {

// For the benchmark: the two matrix products alone, in the workspace that experts_forward has left on a GPU.
void repeat_products(const Experts& experts, const RoutedTokens& tokens, const Tensor& out,
                     Workspace workspace, Stream stream);

}  // namespace tilesieve::moe
