// The three products of unfused neighborhood attention. They are attention's own, with each visible score
// going to, or coming from, a slot in global memory.
#pragma once

#include "attention/sm80_sweep.cuh"

namespace tilesieve {

// A pair's slot lies at the sum of its key's and its query's offsets, in bytes.
struct SlotOffset {
  int64_t bytes;

  template <class Walk, int kAxes>
  TS_DEVICE static int64_t of(const WindowProductParams& params, const Walk& walk, bool is_key,
                              const Point<kAxes>& point, int token) {
    const Region<kAxes> window = walk.subgrid().template reach<Side::kQueries>(point);
    int code = 0;
#pragma unroll
    for (int a = kAxes - 1; a >= 0; --a)
      code = code * params.walk.grid.axes[a].window + (is_key ? point.at[a] : -window.along[a].begin);
    const HeadRows& slots = params.slots.first;
    return code * slots.channel_stride + (is_key ? 0 : token * slots.token_stride);
  }

  template <class Walk>
  TS_DEVICE void describe(const WindowProductParams& params, const Walk& walk,
                          const typename Walk::Met& other) {
    bytes = of(params, walk, !Walk::kOwnsKeys, other.point, other.token);
  }
};

template <class Config>
using SlotSweeper = Sweeper<Config, SlotOffset, WindowProductParams>;

// One stream's tile.
template <class Config>
TS_DEVICE void multiply_windows(const WindowProductParams& params, const SlotSweeper<Config>& block,
                                const typename Config::Walk& walk, int own_token) {
  using Block = SlotSweeper<Config>;
  using Element = typename Block::Element;
  using Mover = typename Block::Mover;
  constexpr int kTiles = Block::kTiles;
  constexpr int kSlice = Config::kShape.head_columns();
  constexpr bool kToSlots = Config::kShape.sweep == Sweep::kToSlots;
  constexpr bool kOwnsKeys = Config::kShape.own_side() == Side::kKeys;

  const auto rows_of = [&](bool keys) {
    return (keys ? params.keys : params.queries)
        .head(block.batch, block.head)
        .from_channel(block.slice() * kSlice);
  };
  if constexpr (kToSlots)
    Mover::template start_loading<Block::kOwnRows>(block.own().heads, rows_of(kOwnsKeys), own_token);

  const int64_t own_offset =
      SlotOffset::of(params, walk, kOwnsKeys, walk.own_point(block.lane_slot()), own_token);
  char* own_slots[kTiles][2];
#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    own_slots[i / 2][i % 2] =
        params.slots.head(block.batch, block.head).data + block.of_row(own_offset, i / 2, i % 2);
  }

  Accumulator<kSlice> sums[kTiles] = {};
  const auto multiply = [&]<class Chunk>(const Chunk& chunk) {
    typename Chunk::Scores scores;
    if constexpr (kToSlots) multiply_rows(scores, block.own().heads, chunk.heads);
    chunk.for_each([&](int tile, int row, int column, SlotOffset offset, bool hidden) {
      auto* slot = reinterpret_cast<Element*>(own_slots[tile][row] + offset.bytes);
      if constexpr (kToSlots) {
        if (!hidden) *slot = static_cast<Element>(scores[tile](row, column));
      } else {
        scores[tile](row, column) = hidden ? 0 : float{__ldg(slot)};
      }
    });
    if constexpr (!kToSlots) add_weighted_rows(sums, scores, chunk.heads);
  };
  const auto fetch = [&](const auto& rows, const Stage&, int token) {
    Mover::template start_loading<Block::kFetchedRows>(rows.heads, rows_of(!kOwnsKeys), token);
  };
  block.run(walk, fetch, [] {}, multiply);
  if constexpr (!kToSlots) block.store(sums, kOwnsKeys ? params.keys : params.queries, own_token);
}

template <class Config>
__global__ void __launch_bounds__(Config::kShape.threads(), Config::kShape.resident)
    sm80_window_product(const __grid_constant__ WindowProductParams params) {
  SlotSweeper<Config>(params).for_each_stream(
      [&](const auto&... place) { multiply_windows<Config>(params, place...); });
}

}  // namespace tilesieve
