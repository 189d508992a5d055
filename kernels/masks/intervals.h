// The mask type over a prepared interval plane.
#pragma once

#include "masks/interval_plane.h"

namespace tilesieve {

// Query tiles of a planned height have an order and exact lists. Smaller ones borrow the list of the planned
// tile that holds them.
template <int kQueryTileSize, int kKeyTileSize>
class IntervalMask {
 public:
  static constexpr int kQueryTile = kQueryTileSize;
  static constexpr int kKeyTile = kKeyTileSize;
  static constexpr bool kStoresKeys = true;
  using Params = MaskParams;
  using Key = KeyBounds;
  static_assert(kKeyTile == kIntervalKeyTile, "summaries are kept for one key tile width");

  TS_PORTABLE IntervalMask(const Params& params, int batch, int head)
      : plane_(params.planes + batch * params.batch_stride +
               head / params.heads_per_plane * params.plane_stride),
        query_length_(params.query_length),
        key_length_(params.key_length) {}

  TS_PORTABLE LinearTiling<kQueryTile> queries() const { return {query_length_}; }
  TS_PORTABLE LinearTiling<kKeyTile> keys() const { return {key_length_}; }

  TS_PORTABLE TileRuns key_tiles(int query_tile) const {
    static_assert(planned_query_tile(kPlan) % kQueryTile == 0, "no list is prepared for this height");
    return array<TileRuns>(layout().key_runs(kPlan))[query_tile / (planned_query_tile(kPlan) / kQueryTile)];
  }
  TS_PORTABLE TileRuns query_tiles(int key_tile) const { return summary(key_tile).query_tiles(queries()); }
  TS_PORTABLE Cover cover(int query_tile, int key_tile) const {
    return summary(key_tile).cover(queries().tokens(query_tile));
  }

  TS_PORTABLE int query_tile_at(int rank) const {
    static_assert(planned_query_tile(kPlan) == kQueryTile, "no order is prepared for this height");
    return array<int>(layout().query_order(kPlan))[rank];
  }
  TS_PORTABLE int key_tile_at(int rank) const { return array<int>(layout().key_order())[rank]; }

  TS_PORTABLE const Key* stored_keys(int key_tile) const { return array<Key>(0) + keys().origin(key_tile); }
  TS_PORTABLE Key key(int key_tile, int slot) const { return stored_keys(key_tile)[slot]; }

  TS_PORTABLE uint32_t hidden_queries(Key key, int query_tile, int first_slot) const {
    const int first = queries().origin(query_tile) + first_slot;
    return key.upper.bits(first) | key.lower.bits(first);
  }

  TS_PORTABLE bool unseen(Key key) const { return key.hides_all(); }

 private:
  static constexpr int kPlan = kQueryTile == planned_query_tile(1) ? 1 : 0;

  TS_PORTABLE PlaneLayout layout() const { return {query_length_, key_length_}; }
  TS_PORTABLE KeyTileSummary summary(int key_tile) const {
    return array<KeyTileSummary>(layout().summaries())[key_tile];
  }

  template <class T>
  TS_PORTABLE const T* array(int64_t word) const {
    return reinterpret_cast<const T*>(plane_ + word);
  }

  const int* plane_;
  int query_length_;
  int key_length_;
};

}  // namespace tilesieve
