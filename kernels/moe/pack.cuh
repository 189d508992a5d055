// A block for each tile, and a thread for each twin.
#pragma once

#include "moe/pack.h"

namespace tilesieve::moe {

template <bool kToPacked, bool kNative>
__global__ void __launch_bounds__(Repacking::kTileTwins) repack(const Repacking job) {
  __builtin_assume(threadIdx.x < Repacking::kTileTwins);
  job.convert<kToPacked, kNative>(job.tile(blockIdx.x), threadIdx.x);
}

}  // namespace tilesieve::moe
