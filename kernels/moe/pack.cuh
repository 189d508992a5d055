// A block for each tile, and a thread for each twin.
#pragma once

#include "moe/pack.h"

namespace tilesieve::moe {

template <bool kToPacked>
__global__ void __launch_bounds__(Repacking::kTileTwins) repack(const Repacking job) {
  const int strip = threadIdx.x / kStripTwins;
  const int twin = threadIdx.x % kStripTwins;
  if constexpr (kToPacked) {
    job.pack(job.tile(blockIdx.x), strip, twin);
  } else {
    job.unpack(job.tile(blockIdx.x), strip, twin);
  }
}

}  // namespace tilesieve::moe
