// The kernels behind pack_weights and unpack_weights.
#pragma once

#include <vector>

#include "runtime/kernel.h"

namespace tilesieve::moe::packing {

std::vector<runtime::KernelSpec> kernel_specs(int compute_capability);

}  // namespace tilesieve::moe::packing
