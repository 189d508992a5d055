// The pass after the backward kernel: a block to each query tile scales, rounds and transposes its sums of dQ.
#pragma once

#include "attention/dq_layout.h"
#include "attention/pass_params.h"
#include "common/sm90_tile.cuh"
#include "masks/mask.h"

namespace tilesieve {

template <class Element, int kHeadSize, int kQueryTile>
__global__ void __launch_bounds__(kPassThreads) attention_dq(const DqParams params) {
  using Dq = DqLayout<kQueryTile, kHeadSize>;
  static_assert(Dq::kWarps * kWarpSize == kPassThreads, "each warp takes the piece of one consumer warp");
  __shared__ SharedTile<kQueryTile, kHeadSize> rows;

  const QueryScratch& scratch = params.scratch;
  const auto [batch, head, tile] = scratch.place(blockIdx.x);
  const int warp = threadIdx.x / kWarpSize;
  const auto* sums = reinterpret_cast<const float4*>(
      scratch.dq_sums + int64_t{scratch.index(batch, head, tile)} * Dq::kTileFloats + warp * Dq::kPieceFloats);

  Accumulator<Dq::kPieceQueries> piece;
#pragma unroll
  for (int i = 0; i < Dq::kPieceQueries / 8; ++i) {
    reinterpret_cast<float4*>(piece.values)[i] = __ldcs(sums + i * kWarpSize + lane_index());
  }
  piece.for_each([&](float& value, int, int) { value *= params.scale; });
  Fragment<Element, Dq::kPieceQueries> rounded;
  rounded.pack(piece);
  rounded.store_transposed(rows, Dq::first_query(warp), Dq::first_channel(warp));
  __syncthreads();

  constexpr int kRowLanes = kHeadSize / rows.kChunkColumns;
  const int column = threadIdx.x % kRowLanes * rows.kChunkColumns;
#pragma unroll
  for (int first = 0; first < kQueryTile; first += kPassThreads / kRowLanes) {
    const int slot = first + threadIdx.x / kRowLanes;
    const int token = LinearTiling<kQueryTile>{scratch.query_length}.token(tile, slot);
    if (token < 0) continue;
    *reinterpret_cast<uint4*>(params.d_q.row(batch, token, head) + column) =
        reinterpret_cast<const uint4&>(rows.chunk(slot, column));
  }
}

}  // namespace tilesieve
