// The sinks' gradient, a block to each head, summed in a fixed order.
#pragma once

#include "attention/pass_params.h"
#include "common/numbers.cuh"
#include "common/warp.cuh"

namespace tilesieve {

template <int kQueryTile>
__global__ void __launch_bounds__(kPassThreads) attention_dsink(const DsinkParams params) {
  constexpr int kWarps = kPassThreads / kWarpSize;
  constexpr int kTileQuads = kQueryTile / 4;
  __shared__ float warp_sums[kWarps];

  const QueryScratch& scratch = params.scratch;
  const int head = blockIdx.x;
  const float sink = params.sinks.data[head * params.sinks.stride] * kLog2E;
  const int64_t quads = int64_t{params.batch} * scratch.tiles * kTileQuads;
  float sum = 0;
#pragma unroll 4
  for (int64_t quad = threadIdx.x; quad < quads; quad += kPassThreads) {
    const int tile = quad / kTileQuads;
    const auto& terms =
        scratch.terms<kQueryTile>(scratch.index(tile / scratch.tiles, head, tile % scratch.tiles));
    const float4 lse2 = reinterpret_cast<const float4*>(terms.lse2)[quad % kTileQuads];
    const float4 delta = reinterpret_cast<const float4*>(terms.delta)[quad % kTileQuads];
    sum -= fast_exp2(sink - lse2.x) * delta.x + fast_exp2(sink - lse2.y) * delta.y +
           fast_exp2(sink - lse2.z) * delta.z + fast_exp2(sink - lse2.w) * delta.w;
  }

  sum = lane_sum<kWarpSize>(sum);
  if (lane_index() == 0) warp_sums[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  sum = lane_sum<kWarps>(warp_sums[threadIdx.x % kWarps]);
  if (threadIdx.x == 0) params.d_sink[head] = sum;
}

}  // namespace tilesieve
