// Adds up the terms that a backward sweep leaves, in an order that depends on nothing but the sizes.
#pragma once

#include "common/overlap.cuh"
#include "common/warp.cuh"
#include "norm/gpu_params.h"
#include "norm/piece.cuh"

namespace tilesieve::norm {

// blockIdx.x is the columns, or with only four of those, the segment.
template <class Sum>
__global__ void __launch_bounds__(kSumThreads) sum_terms(const __grid_constant__ SumParams params) {
  constexpr int kWarps = kSumThreads / kWarpSize;
  __shared__ float4 warp_sums[kWarps][kWarpSize];
  await_previous_kernel();
  admit_next_kernel();

  const int quads = params.block_quads;
  const int segment = quads == 1 ? blockIdx.x : 0;
  const int first = segment * params.segment_rows;
  const RowRange rows = params.routing.kind == Routing::Kind::kSorted
                            ? params.routing.rows_of(segment, params.rows)
                            : RowRange{first, first + lesser(params.segment_rows, params.rows - first)};
  const int first_column = quads == 1 ? 0 : 4 * quads * blockIdx.x;
  const int column = first_column + 4 * (threadIdx.x % quads);

  float4 sum = {};
  if (column < params.stride) {
#pragma unroll 8
    for (int row = rows.begin + threadIdx.x / quads; row < rows.end; row += kSumThreads / quads)
      sum += *reinterpret_cast<const float4*>(params.terms + int64_t{row} * params.stride + column);
  }
  for (int distance = quads; distance < kWarpSize; distance *= 2) {
    const auto other = [&](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
    sum += float4{other(sum.x), other(sum.y), other(sum.z), other(sum.w)};
  }
  warp_sums[threadIdx.x / kWarpSize][lane_index()] = sum;
  __syncthreads();

  if (threadIdx.x >= 4 * quads) return;
  float total = 0;
#pragma unroll
  for (const auto& sums : warp_sums) total += reinterpret_cast<const float*>(sums)[threadIdx.x];
  const int own_column = first_column + threadIdx.x;
  if (own_column < params.columns) {
    static_cast<Sum*>(params.sums)[int64_t{segment} * params.columns + own_column] = static_cast<Sum>(total);
  } else if (own_column == params.columns && params.next_sums != nullptr) {
    static_cast<Sum*>(params.next_sums)[segment] = static_cast<Sum>(total);
  }
}

}  // namespace tilesieve::norm
