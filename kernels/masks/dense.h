// The masks that the lengths alone describe.
#pragma once

#include "masks/mask.h"

namespace tilesieve {

// Every query sees every key, or under kCausal those up to its own position counted from the end.
template <int kQueryTileSize, int kKeyTileSize, bool kCausal>
class PlainMask {
 public:
  static constexpr int kQueryTile = kQueryTileSize;
  static constexpr int kKeyTile = kKeyTileSize;
  static constexpr bool kStoresKeys = false;
  using Params = MaskParams;
  struct Key {
    int first_query;
  };

  TS_PORTABLE PlainMask(const Params& params, int /*batch*/, int /*head*/)
      : query_length_(params.query_length), key_length_(params.key_length) {}

  TS_PORTABLE LinearTiling<kQueryTile> queries() const { return {query_length_}; }
  TS_PORTABLE LinearTiling<kKeyTile> keys() const { return {key_length_}; }

  TS_PORTABLE TileRuns key_tiles(int query_tile) const {
    const int end = kCausal ? queries().tokens(query_tile).end + key_length_ - query_length_ : key_length_;
    return TileRuns::of(0, ceil_div(greater(end, 0), kKeyTile));
  }

  TS_PORTABLE TileRuns query_tiles(int key_tile) const {
    return TileRuns::of(first_query(keys().origin(key_tile)) / kQueryTile, queries().count());
  }

  TS_PORTABLE Cover cover(int query_tile, int key_tile) const {
    const Range rows = queries().tokens(query_tile);
    if (key(key_tile, 0).first_query >= rows.end) return Cover::kHidden;
    return key(key_tile, kKeyTile - 1).first_query <= rows.begin ? Cover::kFull : Cover::kPartial;
  }

  TS_PORTABLE int query_tile_at(int rank) const { return kCausal ? queries().count() - 1 - rank : rank; }
  TS_PORTABLE int key_tile_at(int rank) const { return rank; }

  TS_PORTABLE Key key(int key_tile, int slot) const {
    const int token = keys().origin(key_tile) + slot;
    return {token < key_length_ ? first_query(token) : kIntMax};
  }

  TS_PORTABLE uint32_t hidden_queries(Key key, int query_tile, int first_slot) const {
    return low_bits(key.first_query - (queries().origin(query_tile) + first_slot));
  }

  TS_PORTABLE bool unseen(Key /*key*/) const { return false; }

 private:
  TS_PORTABLE int first_query(int key_token) const {
    return kCausal ? greater(key_token + query_length_ - key_length_, 0) : 0;
  }

  int query_length_;
  int key_length_;
};

template <int kQueryTile, int kKeyTile>
using DenseMask = PlainMask<kQueryTile, kKeyTile, false>;

template <int kQueryTile, int kKeyTile>
using CausalMask = PlainMask<kQueryTile, kKeyTile, true>;

}  // namespace tilesieve
