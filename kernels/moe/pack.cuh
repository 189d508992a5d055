// A block for each tile, and a thread for each twin.
#pragma once

#include "moe/pack.h"

namespace tilesieve::moe {

// Without the second bound, ptxas spills in order to fit more blocks on an SM.
template <bool kToPacked, bool kNative>
__global__ void __launch_bounds__(Repacking::kTileTwins, 1) repack(const Repacking job) {
  __builtin_assume(threadIdx.x < Repacking::kTileTwins);
  job.convert<kToPacked, kNative>(job.tile(blockIdx.x), threadIdx.x);
}

}  // namespace tilesieve::moe
