// Runs a pass of padded_passes.h. Warps take the moves in turn, and the grid's y axis shares out the columns.
#pragma once

#include "common/overlap.cuh"
#include "moe/activation.cuh"
#include "moe/padded_passes.h"
#include "moe/quantize.cuh"

namespace tilesieve::moe {

inline constexpr int kTransferWarps = Transfer::kThreads / kWarpSize;

// Numbers the live rows without gaps, so that the work follows the counts and not the capacity.
struct LiveRows {
  int starts[kMaxExperts];
  int warp_totals[kTransferWarps];

  // The whole block must call it. Returns how many there are.
  TS_DEVICE int enumerate(const Padding& padding) {
    const int share = ceil_div(padding.experts, Transfer::kThreads);
    const int first = threadIdx.x * share;
    const int last = lesser(first + share, padding.experts);
    int own = 0;
    for (int expert = first; expert < last; ++expert) {
      starts[expert] = own;
      own += padding.count(expert);
    }

    int through = own;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, through, distance);
      if (lane_index() >= distance) through += earlier;
    }
    if (lane_index() == kWarpSize - 1) warp_totals[threadIdx.x / kWarpSize] = through;
    __syncthreads();

    const int total = lane_index() < kTransferWarps ? warp_totals[lane_index()] : 0;
    const int before = __reduce_add_sync(kAllLanes, lane_index() < warp_index() ? total : 0) + through - own;
    for (int expert = first; expert < last; ++expert) starts[expert] += before;
    __syncthreads();
    return __reduce_add_sync(kAllLanes, total);
  }

  // Returns expert * capacity + row.
  TS_DEVICE int locate(int rank, const Padding& padding) const {
    int expert = 0;
    for (int candidates = padding.experts; candidates > 1; candidates -= candidates / 2) {
      if (starts[expert + candidates / 2] <= rank) expert += candidates / 2;
    }
    return expert * padding.capacity + (rank - starts[expert]);
  }
};

template <class Pass>
TS_DEVICE void store_quantized(const Pass& pass, const Move& move, int column, const Octet& octet) {
  const BlockQuantizer quantizer(block_peak(octet), pass.global_scales[move.expert]);
  *reinterpret_cast<uint32_t*>(pass.codes_at(move, column)) = quantizer.codes(octet);
  if (column % kBlockColumns == 0) *pass.scale_at(move, column) = quantizer.scale_byte();
}

// What one lane holds between a load and a store.
template <class Pass>
struct Run;

template <>
struct Run<QuantizePass> {
  Octet values;
  float weight;

  TS_DEVICE void load(const QuantizePass& pass, const Move& move, int column) {
    values = load_octet(pass.values + pass.source_index(move, column));
    weight = pass.weights != nullptr ? pass.weights[move.route] : 1;
  }

  TS_DEVICE void store(const QuantizePass& pass, const Move& move, int column) const {
    store_quantized(pass, move, column, values * weight);
  }
};

template <>
struct Run<ActivatePass> {
  Octet gate;
  Octet up;

  TS_DEVICE void load(const ActivatePass& pass, const Move& move, int column) {
    gate = load_octet(pass.gate_at(move, column));
    up = load_octet(pass.gate_at(move, column) + pass.up_distance());
  }

  TS_DEVICE void store(const ActivatePass& pass, const Move& move, int column) const {
    store_quantized(pass, move, column, activated(gate, up, pass.activation));
  }
};

template <>
struct Run<CopyPass> {
  uint4 codes;
  unsigned char scale;

  TS_DEVICE void load(const CopyPass& pass, const Move& move, int column) {
    const int64_t block = pass.source_index(move, column) / kBlockColumns;
    codes = reinterpret_cast<const uint4*>(pass.codes)[block];
    scale = pass.scales[block];
  }

  TS_DEVICE void store(const CopyPass& pass, const Move& move, int column) const {
    *reinterpret_cast<uint4*>(pass.codes_at(move, column)) = codes;
    *pass.scale_at(move, column) = scale;
  }
};

template <class Pass>
__global__ void __launch_bounds__(Pass::kThreads, Pass::kBlocksPerSm) padded_rows(const Pass pass) {
  __shared__ LiveRows live_rows;
  await_previous_kernel();
  admit_next_kernel();

  const auto warp_column = [&](int run) -> int {
    return (run * gridDim.y + blockIdx.y) * kWarpSize * Pass::kRunColumns;
  };
  // Lanes past the end of the row repeat its last block, which keeps the warp whole for its shuffles.
  const auto column = [&](int run) {
    const int own = lane_index() * Pass::kRunColumns;
    return lesser(warp_column(run) + own, pass.out.columns - kBlockColumns + own % kBlockColumns);
  };

  const bool counted = pass.padding.counts != nullptr;
  const int moves = counted ? live_rows.enumerate(pass.padding) : pass.moves;
  for (int rank = warp_index() * gridDim.x + blockIdx.x; rank < moves; rank += kTransferWarps * gridDim.x) {
    const Move move = pass.move(counted ? live_rows.locate(rank, pass.padding) : rank);
    if (!move.valid) continue;

    Run<Pass> runs[Pass::kDepth];
#pragma unroll
    for (int run = 0; run < Pass::kDepth; ++run) runs[run].load(pass, move, column(run));
#pragma unroll
    for (int run = 0; run < Pass::kDepth; ++run) {
      if (warp_column(run) < pass.out.columns) runs[run].store(pass, move, column(run));
    }
  }
}

}  // namespace tilesieve::moe
