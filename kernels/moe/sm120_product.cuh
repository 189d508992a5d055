// The grouped sparse product on sm_120's FP4 instruction, or on its twin.
#pragma once

#include "moe/sm120_sparse_mma.cuh"
#include "moe/warp_product.cuh"

namespace tilesieve::moe {

template <TileShape kShape>
__global__ void __launch_bounds__(kShape.threads(), kShape.resident)
    sm120_product(const __grid_constant__ ProductParams params) {
  constexpr bool kEmulated = kShape.multiplier == Multiplier::kSm120Twin;
  using Instruction = cuda::std::conditional_t<kEmulated, TwinInstruction, HardwareInstruction>;
  run_warp_product<kShape, NativeWarp<Instruction>>(params);
}

}  // namespace tilesieve::moe
