// The pass before the backward kernels. A block to each query tile writes its RowTerms, and zeroes its sums
// of dQ if it has any.
#pragma once

#include "attention/pass_params.h"
#include "common/numbers.cuh"
#include "common/warp.cuh"
#include "masks/neighborhood.h"

namespace tilesieve {

template <int kQueryTile>
TS_DEVICE LinearTiling<kQueryTile> query_tiling(const MaskParams& mask) {
  return {mask.query_length};
}

template <int kQueryTile>
TS_DEVICE BoxTiling<kGridAxes, kQueryTile> query_tiling(const NeighborhoodParams& mask) {
  return {mask.grid, mask.queries, 0};
}

template <class Element, int kQueryTile, class Masks = MaskParams>
__global__ void __launch_bounds__(kPassThreads, 4)
    attention_delta(const __grid_constant__ DeltaParams<Masks> params) {
  constexpr int kRounds = 4;
  constexpr int kRowsAtOnce = kQueryTile / kRounds;
  constexpr int kRowLanes = kPassThreads / kRowsAtOnce;

  // Heads vary fastest, as they do in a contiguous tensor.
  const QueryScratch& scratch = params.scratch;
  const int block = blockIdx.x;
  const int head = block % scratch.heads;
  const int tile = block / scratch.heads % scratch.tiles;
  const int batch = block / scratch.heads / scratch.tiles;
  const int index = scratch.index(batch, head, tile);
  const auto queries = query_tiling<kQueryTile>(params.mask);
  const int lane = threadIdx.x % kRowLanes;
  const int first_slot = threadIdx.x / kRowLanes;

  // Of the lanes that share a row, lane r reports on round r.
  const int slot = first_slot + lane * kRowsAtOnce;
  const int token = lane < kRounds ? queries.token(tile, slot) : -1;
  const float lse = token < 0 ? -kInfinity : params.lse.at(batch, head, token);
  float delta = token < 0 || params.d_lse.data == nullptr ? 0 : -params.d_lse.at(batch, head, token);

  float products[kRounds] = {};
#pragma unroll 1
  for (int chunk = lane; chunk < params.value_chunks; chunk += kRowLanes) {
    uint4 out[kRounds];
    uint4 d_out[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int row = greater(queries.token(tile, first_slot + round * kRowsAtOnce), 0);
      const auto load = [&](const AlignedRows& rows) {
        return __ldcs(reinterpret_cast<const uint4*>(rows.head(batch, head) + row * rows.token_stride) +
                      chunk);
      };
      out[round] = load(params.out);
      d_out[round] = load(params.d_out);
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) products[round] += dot<Element>(out[round], d_out[round]);
  }

  float4* sums = static_cast<float4*>(scratch.dq_sums) + int64_t{index} * params.sum_quads;
  for (int i = threadIdx.x; i < params.sum_quads; i += kPassThreads) sums[i] = make_float4(0, 0, 0, 0);
  for (int64_t i = int64_t{block} * kPassThreads + threadIdx.x; i < params.counter_count;
       i += int64_t{gridDim.x} * kPassThreads) {
    params.counters[i] = 0;
  }

#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const float sum = lane_sum<kRowLanes>(products[round]);
    if (round == lane) delta += sum;
  }
  if (lane >= kRounds) return;
  const RowTerms<1> own = {{lse == -kInfinity ? kInfinity : lse * kLog2E}, {lse == -kInfinity ? 0 : delta}};
  RowTerms<kQueryTile>& terms = scratch.terms<kQueryTile>(index);
  terms.lse2[slot] = own.lse2[0];
  terms.delta[slot] = own.delta[0];
  if (scratch.by_token != nullptr && token >= 0)
    scratch.by_token[(int64_t{batch} * scratch.heads + head) * queries.size() + token] = own;
}

}  // namespace tilesieve
