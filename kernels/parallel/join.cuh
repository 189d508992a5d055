// A block for each slice.
#pragma once

#include "common/numbers.cuh"
#include "parallel/join.h"

namespace tilesieve::parallel {

template <class Total, class Part, int kWidth>
__global__ void __launch_bounds__(kJoinThreads) join(const __grid_constant__ JoinParams params) {
  const Slice<Total, Part, float, kWidth> slice(params, blockIdx.x);
  slice.join_values(threadIdx.x, kJoinThreads);
  if (params.lse == nullptr) return;
  __syncthreads();
  slice.join_lses(threadIdx.x, kJoinThreads);
}

}  // namespace tilesieve::parallel
