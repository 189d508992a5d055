// The pass before the backward kernels. A block to each query tile writes its RowTerms, and zeroes its sums
// of dQ if it has any. Only the device knows an interval mask, so this is also where kernels are chosen by
// it.
#pragma once

#include "attention/pass_params.h"
#include "common/numbers.cuh"
#include "common/warp.cuh"
#include "masks/intervals.h"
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

// Whether query tiles meet so few key tiles that zeroing, adding up and rounding their sums of dQ would take
// longer than working the scores out twice. Every warp looks at the same sample.
TS_DEVICE bool prefers_no_sums(const DeltaParams<MaskParams>& params) {
  constexpr int kFewestSummedVisits = 4 * kWarpSize;
  if (params.short_mask_counters == 0) return false;
  const IntervalMask<planned_query_tile(0), kIntervalKeyTile> mask(params.mask, lane_index() % params.batch,
                                                                   lane_index() % params.scratch.heads);
  const int tile = (2 * lane_index() + 1) * mask.queries().count() / (2 * kWarpSize);
  return __reduce_add_sync(kAllLanes, mask.key_tiles(tile).size()) < kFewestSummedVisits;
}

TS_DEVICE bool prefers_no_sums(const DeltaParams<NeighborhoodParams>&) { return false; }

// The compiler needs a few more registers for Blackwell.
inline constexpr int kResidentDeltaBlocks = __CUDA_ARCH__ >= 1000 ? 3 : 4;

template <class Element, int kQueryTile, class Masks = MaskParams>
__global__ void __launch_bounds__(kPassThreads, kResidentDeltaBlocks)
    attention_delta(const __grid_constant__ DeltaParams<Masks> params) {
  constexpr int kRounds = 4;
  constexpr int kRowsAtOnce = kQueryTile / kRounds;
  constexpr int kRowLanes = kPassThreads / kRowsAtOnce;
  constexpr int kBeyondAllTickets = kMaxTokens / 2 * 3;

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

  const bool no_sums = prefers_no_sums(params);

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
  for (int i = threadIdx.x; !no_sums && i < params.sum_quads; i += kPassThreads)
    sums[i] = make_float4(0, 0, 0, 0);
  for (int64_t i = int64_t{block} * kPassThreads + threadIdx.x; i < params.counter_count;
       i += int64_t{gridDim.x} * kPassThreads) {
    params.counters[i] = (i < params.short_mask_counters) == no_sums ? 0 : kBeyondAllTickets;
  }

#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const float sum = lane_sum<kRowLanes>(products[round]);
    if (round == lane) delta += sum;
  }
  if (lane >= kRounds) return;
  const RowTerms<1> own = {{lse == -kInfinity ? kInfinity : lse * kLog2E}, {lse == -kInfinity ? 0 : delta}};
  if (scratch.row_terms != nullptr) {
    RowTerms<kQueryTile>& terms = scratch.terms<kQueryTile>(index);
    terms.lse2[slot] = own.lse2[0];
    terms.delta[slot] = own.delta[0];
  }
  if (scratch.by_token != nullptr && token >= 0)
    scratch.by_token[(int64_t{batch} * scratch.heads + head) * queries.size() + token] = own;
}

}  // namespace tilesieve
