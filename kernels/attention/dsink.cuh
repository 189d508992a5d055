// The sinks' gradient, a block to each head, summed in a fixed order.
#pragma once

#include "attention/pass_params.h"
#include "common/numbers.cuh"
#include "common/warp.cuh"

namespace tilesieve {

template <int kQueryTile>
__global__ void __launch_bounds__(kPassThreads) attention_dsink(const DsinkParams params) {
  constexpr int kWarps = kPassThreads / kWarpSize;
  constexpr int kRun = lesser(kQueryTile, 4);  // rows that a thread loads at once
  constexpr int kTileRuns = kQueryTile / kRun;
  __shared__ float warp_sums[kWarps];

  const QueryScratch& scratch = params.scratch;
  const int head = blockIdx.x;
  const float sink = params.sinks.data[head * params.sinks.stride] * kLog2E;
  const int64_t runs = int64_t{params.batch} * scratch.tiles * kTileRuns;
  float sum = 0;
#pragma unroll 4
  for (int64_t run = threadIdx.x; run < runs; run += kPassThreads) {
    const int tile = run / kTileRuns;
    const auto& terms =
        scratch.terms<kQueryTile>(scratch.index(tile / scratch.tiles, head, tile % scratch.tiles));
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int row = static_cast<uint32_t>(run) % kTileRuns * kRun + i;
      sum -= fast_exp2(sink - terms.lse2[row]) * terms.delta[row];
    }
  }

  sum = lane_sum<kWarpSize>(sum);
  if (lane_index() == 0) warp_sums[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  sum = lane_sum<kWarps>(warp_sums[threadIdx.x % kWarps]);
  if (threadIdx.x == 0) params.d_sink[head] = sum;
}

}  // namespace tilesieve
