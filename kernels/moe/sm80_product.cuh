// The grouped sparse product in bfloat16, for any GPU from sm_80 up.
#pragma once

#include "moe/sm80_sparse_mma.cuh"
#include "moe/warp_product.cuh"

namespace tilesieve::moe {

// Where shared memory holds only one block, that block may have all the registers.
inline constexpr bool kSmHoldsTwoBlocks = __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1200;

template <TileShape kShape>
__global__ void __launch_bounds__(kShape.threads(), kSmHoldsTwoBlocks ? kShape.resident : 1)
    sm80_product(const __grid_constant__ ProductParams params) {
  run_warp_product<kShape, DequantizingWarp>(params);
}

}  // namespace tilesieve::moe
