// The pass before the backward kernel: a block to each query tile writes its RowTerms and zeroes its sums of dQ.
#pragma once

#include "attention/pass_params.h"
#include "common/numbers.cuh"
#include "common/warp.cuh"
#include "masks/mask.h"

namespace tilesieve {

template <class Element, int kHeadSize, int kQueryTile>
__global__ void __launch_bounds__(kPassThreads) attention_delta(const DeltaParams params) {
  constexpr int kRowLanes = kHeadSize / 8;
  constexpr int kRowsAtOnce = kPassThreads / kRowLanes;
  constexpr int kRounds = kQueryTile / kRowsAtOnce;
  static_assert(kQueryTile % kRowsAtOnce == 0 && kRounds <= kRowLanes, "the block must cover the tile evenly");

  const QueryScratch& scratch = params.scratch;
  const auto [batch, head, tile] = scratch.place(blockIdx.x);
  const int index = scratch.index(batch, head, tile);
  const LinearTiling<kQueryTile> queries{scratch.query_length};
  const int chunk = threadIdx.x % kRowLanes;
  const int first_slot = threadIdx.x / kRowLanes;

  uint4 out[kRounds] = {};
  uint4 d_out[kRounds] = {};
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int token = queries.token(tile, first_slot + round * kRowsAtOnce);
    if (token < 0) continue;
    out[round] = __ldcs(reinterpret_cast<const uint4*>(params.out.row(batch, token, head)) + chunk);
    d_out[round] = __ldcs(reinterpret_cast<const uint4*>(params.d_out.row(batch, token, head)) + chunk);
  }

  // Of the lanes that share a row, lane r reports on round r.
  const int slot = first_slot + chunk * kRowsAtOnce;
  const int token = chunk < kRounds ? queries.token(tile, slot) : -1;
  const float lse = token < 0 ? -kInfinity : params.lse.at(batch, head, token);
  float delta = token < 0 || params.d_lse.data == nullptr ? 0 : -params.d_lse.at(batch, head, token);

  auto* sums = reinterpret_cast<float4*>(scratch.dq_sums + int64_t{index} * kQueryTile * kHeadSize);
#pragma unroll
  for (int i = 0; i < 2 * kRounds; ++i) sums[i * kPassThreads + threadIdx.x] = {};
  if (blockIdx.x == 0 && threadIdx.x == 0) *params.next_ticket = 0;

#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const auto dot = [](uint32_t left, uint32_t right) {
      const float2 a = unpack_pair<Element>(left);
      const float2 b = unpack_pair<Element>(right);
      return a.x * b.x + a.y * b.y;
    };
    const uint4 a = out[round];
    const uint4 b = d_out[round];
    const float sum = lane_sum<kRowLanes>(dot(a.x, b.x) + dot(a.y, b.y) + dot(a.z, b.z) + dot(a.w, b.w));
    if (round == chunk) delta += sum;
  }
  if (chunk < kRounds) {
    RowTerms<kQueryTile>& terms = scratch.terms<kQueryTile>(index);
    terms.lse2[slot] = lse == -kInfinity ? kInfinity : lse * kLog2E;
    terms.delta[slot] = lse == -kInfinity ? 0 : delta;
  }
}

}  // namespace tilesieve
