// A block for each slice.
#pragma once

#include "common/numbers.cuh"
#include "parallel/join.h"

namespace tilesieve::parallel {

// Left to choose, ptxas spills on Ampere to fit one more block.
inline constexpr int kJoinBlocksPerSm = 4;

template <class Total, class Part, int kWidth>
__global__ void __launch_bounds__(kJoinThreads, kJoinBlocksPerSm)
    join(const __grid_constant__ JoinParams params) {
  const Slice<Total, Part, float, kWidth> slice(params, blockIdx.x);
  slice.join_values(threadIdx.x, kJoinThreads);
  if (params.lse == nullptr) return;
  __syncthreads();
  slice.join_lses(threadIdx.x, kJoinThreads);
}

}  // namespace tilesieve::parallel
