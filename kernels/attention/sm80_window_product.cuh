// The three products of unfused neighborhood attention. They are attention's own, with each visible score
// going to, or coming from, a slot in global memory.
#pragma once

#include "attention/sm80_sweep.cuh"

namespace tilesieve {

// A pair's slot lies at the sum of its key's and its query's offsets, in bytes.
template <class Walk>
struct SlotOffsets {
  const Neighborhood& grid;
  const Walk& walk;
  HeadRows slots;

  template <int kAxes>
  TS_DEVICE int code(const Point<kAxes>& point) const {
    int code = 0;
#pragma unroll
    for (int a = kAxes - 1; a >= 0; --a) code = code * grid.axes[a].window + point.at[a];
    return code;
  }

  template <int kAxes>
  TS_DEVICE int64_t of_key(const Point<kAxes>& key) const {
    return code(key) * slots.channel_stride;
  }

  template <int kAxes>
  TS_DEVICE int64_t of_query(const Point<kAxes>& query, int token) const {
    const Region<kAxes> window = walk.subgrid().template reach<Side::kQueries>(query);
    Point<kAxes> first_key;
#pragma unroll
    for (int a = 0; a < kAxes; ++a) first_key.at[a] = window.along[a].begin;
    return token * slots.token_stride - of_key(first_key);
  }
};

template <class Config>
__global__ void __launch_bounds__(Config::kShape.threads(), Config::kShape.resident)
    sm80_window_product(const __grid_constant__ WindowProductParams params) {
  using Block = Sweeper<Config, int64_t>;
  using Element = typename Block::Element;
  using Mover = typename Block::Mover;
  constexpr int kTiles = Block::kTiles;
  constexpr int kSlice = Config::kShape.other_columns();
  constexpr bool kToSlots = Config::kShape.sweep == Sweep::kToSlots;
  constexpr bool kOwnsKeys = Config::kShape.own_side() == Side::kKeys;

  const Block block(params.walk);
  auto walk = block.walk(block.head);
  const auto rows_of = [&](bool keys) {
    return (keys ? params.keys : params.queries)
        .head(block.batch, block.head)
        .from_channel(block.slice() * kSlice);
  };
  const int own_token = walk.own_token(block.lane_slot());
  if constexpr (kToSlots)
    Mover::template start_loading<Block::kOwnRows, kSlice>(block.own(), rows_of(kOwnsKeys), own_token);

  const SlotOffsets<decltype(walk)> offsets = {params.walk.grid, walk,
                                               params.slots.head(block.batch, block.head)};
  const auto offset_of = [&](bool key, const auto& point, int token) {
    return key ? offsets.of_key(point) : offsets.of_query(point, token);
  };
  const int64_t own_offset = offset_of(kOwnsKeys, walk.own_point(block.lane_slot()), own_token);
  char* own_slots[kTiles][2];
#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i)
    own_slots[i / 2][i % 2] = offsets.slots.data + block.of_row(own_offset, i / 2, i % 2);

  Accumulator<kSlice> sums[kTiles] = {};
  const auto multiply = [&]<class Chunk>(const Chunk& chunk) {
    typename Chunk::Scores scores;
    if constexpr (kToSlots) multiply_rows<Element, kSlice>(scores, block.own(), chunk.rows);
    chunk.for_each([&](int tile, int row, int column, int64_t offset, bool hidden) {
      auto* slot = reinterpret_cast<Element*>(own_slots[tile][row] + offset);
      if constexpr (kToSlots) {
        if (!hidden) *slot = static_cast<Element>(scores[tile](row, column));
      } else {
        scores[tile](row, column) = hidden ? 0 : float{__ldg(slot)};
      }
    });
    if constexpr (!kToSlots) add_weighted_rows<Element>(sums, scores, chunk.rows, 0);
  };
  const auto fetch = [&](auto* rows, const Stage&, int token) {
    Mover::template start_loading<Block::kFetchedRows, kSlice>(rows, rows_of(!kOwnsKeys), token);
  };
  const auto annotate = [&](int64_t& offset, const auto& other) {
    offset = offset_of(!kOwnsKeys, other.point, other.token);
  };
  block.run(walk, fetch, annotate, [] {}, multiply);
  if constexpr (!kToSlots) Mover::store(sums, block.own(), rows_of(kOwnsKeys), own_token);
}

}  // namespace tilesieve
