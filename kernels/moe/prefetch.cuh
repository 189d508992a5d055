// Brings weights into L2 while memory has nothing else to do. GPUs before Hopper cannot.
#pragma once

#include "common/sm90_copy.cuh"
#include "moe/weight_layout.h"

namespace tilesieve::moe {

TS_DEVICE void prefetch_steps(const PackedMatrix& weights, int64_t first, uint32_t steps) {
#if __CUDA_ARCH__ >= 900
  prefetch_bytes_to_l2(weights.codes + first, steps * sizeof(Codes), kUsedOnce);
  prefetch_bytes_to_l2(weights.positions + first, steps * sizeof(Positions), kUsedOnce);
  prefetch_bytes_to_l2(weights.scales + first, steps * sizeof(Scales), kUsedOnce);
#endif
}

}  // namespace tilesieve::moe
