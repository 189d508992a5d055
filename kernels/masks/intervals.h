// The mask type over a prepared interval plane.
#pragma once

#include "masks/interval_plane.h"

namespace tilesieve {

// Query tiles of a planned height have an order and exact lists. Smaller ones borrow the list of the planned
// tile that holds them, and narrower key tiles its summary.
//
// Hidden blocks show in cover() alone, so a hidden tile must never be masked key by key.
template <int kQueryTileSize, int kKeyTileSize>
class IntervalMask {
 public:
  static constexpr int kQueryTile = kQueryTileSize;
  static constexpr int kKeyTile = kKeyTileSize;
  static constexpr bool kStoresKeys = true;
  using Params = MaskParams;
  using Key = KeyBounds;
  static_assert(kIntervalKeyTile % kKeyTile == 0, "summaries are kept for one key tile width");

  TS_PORTABLE IntervalMask(const Params& params, int batch, int head)
      : plane_(params.planes + batch * params.batch_stride +
               head / params.heads_per_plane * params.plane_stride),
        blocks_(params.blocks),
        batch_(batch),
        head_(head),
        query_length_(params.query_length),
        key_length_(params.key_length) {}

  TS_PORTABLE LinearTiling<kQueryTile> queries() const { return {query_length_}; }
  TS_PORTABLE LinearTiling<kKeyTile> keys() const { return {key_length_}; }

  TS_PORTABLE TileRuns key_tiles(int query_tile) const {
    static_assert(planned_query_tile(kPlan) % kQueryTile == 0, "no list is prepared for this height");
    const TileRuns runs =
        array<TileRuns>(layout().key_runs(kPlan))[query_tile / (planned_query_tile(kPlan) / kQueryTile)];
    const auto own = [&](int tile) { return kParts == 1 ? tile : lesser(tile * kParts, keys().count()); };
    return {own(runs.begin), own(runs.gap_begin), own(runs.gap_end), own(runs.end)};
  }
  TS_PORTABLE TileRuns query_tiles(int key_tile) const { return summary(key_tile).query_tiles(queries()); }
  TS_PORTABLE Cover cover(int query_tile, int key_tile) const {
    if (blocks_.hides(batch_, head_, queries().origin(query_tile), keys().origin(key_tile)))
      return Cover::kHidden;
    return summary(key_tile).cover(queries().tokens(query_tile));
  }

  TS_PORTABLE int query_tile_at(int rank) const {
    static_assert(planned_query_tile(kPlan) == kQueryTile, "no order is prepared for this height");
    return array<int>(layout().query_order(kPlan))[rank];
  }
  TS_PORTABLE int key_tile_at(int rank) const {
    static_assert(kParts == 1, "no order is prepared for this width");
    return array<int>(layout().key_order())[rank];
  }

  TS_PORTABLE const Key* stored_keys(int key_tile) const { return array<Key>(0) + keys().origin(key_tile); }
  TS_PORTABLE Key key(int key_tile, int slot) const { return stored_keys(key_tile)[slot]; }

  TS_PORTABLE uint32_t hidden_queries(Key key, int query_tile, int first_slot) const {
    const int first = queries().origin(query_tile) + first_slot;
    return key.upper.bits(first) | key.lower.bits(first);
  }

  TS_PORTABLE bool unseen(Key key) const { return key.hides_all(); }

 private:
  static constexpr int kPlan = kQueryTile == planned_query_tile(1) ? 1 : 0;
  static constexpr int kParts = kIntervalKeyTile / kKeyTile;

  TS_PORTABLE PlaneLayout layout() const { return {query_length_, key_length_}; }
  TS_PORTABLE KeyTileSummary summary(int key_tile) const {
    return array<KeyTileSummary>(layout().summaries())[key_tile / kParts];
  }

  template <class T>
  TS_PORTABLE const T* array(int64_t word) const {
    return reinterpret_cast<const T*>(plane_ + word);
  }

  const int* plane_;
  BlockFlags blocks_;
  int batch_;
  int head_;
  int query_length_;
  int key_length_;
};

}  // namespace tilesieve
