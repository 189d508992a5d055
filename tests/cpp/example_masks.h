// The examples of docs/adding-a-mask.md.
#pragma once

#include "masks/dense.h"
#include "masks/rules.h"

namespace tilesieve {
namespace masks {

// Causal chunks of `size` tokens.
struct ChunkRule {
  int size;

  TS_PORTABLE KeyBounds operator()(KeySite key) const {
    return key.seen_by({key.token, key.token - key.token % size + size});
  }
};

}  // namespace masks

// A query sees itself, and the keys 1, 2, 4, 8, ... positions behind it. Queries and keys are equally many.
template <int kQueryTileSize, int kKeyTileSize>
class LogSparseMask {
 public:
  static constexpr int kQueryTile = kQueryTileSize;
  static constexpr int kKeyTile = kKeyTileSize;
  static constexpr bool kStoresKeys = false;
  using Params = MaskParams;
  using Key = int;  // its token, or -1 for padding

  TS_PORTABLE LogSparseMask(const Params& params, int batch, int head) : causal_(params, batch, head) {}

  TS_PORTABLE LinearTiling<kQueryTile> queries() const { return causal_.queries(); }
  TS_PORTABLE LinearTiling<kKeyTile> keys() const { return causal_.keys(); }

  // Lists may hold hidden tiles, so those of the causal mask will do.
  TS_PORTABLE TileRuns key_tiles(int query_tile) const { return causal_.key_tiles(query_tile); }
  TS_PORTABLE TileRuns query_tiles(int key_tile) const { return causal_.query_tiles(key_tile); }
  TS_PORTABLE int query_tile_at(int rank) const { return causal_.query_tile_at(rank); }
  TS_PORTABLE int key_tile_at(int rank) const { return causal_.key_tile_at(rank); }

  TS_PORTABLE Cover cover(int query_tile, int key_tile) const {
    const Range rows = queries().tokens(query_tile);
    const Range columns = keys().tokens(key_tile);
    const bool meet = distance_from(rows.begin - (columns.end - 1)) < rows.end - columns.begin;
    return meet ? Cover::kPartial : Cover::kHidden;
  }

  TS_PORTABLE Key key(int key_tile, int slot) const { return keys().token(key_tile, slot); }

  TS_PORTABLE uint32_t hidden_queries(Key key, int query_tile, int first_slot) const {
    uint32_t hidden = ~0U;
    if (key < 0) return hidden;
    const int first = queries().origin(query_tile) + first_slot - key;
    for (int64_t distance = distance_from(first); distance < first + 32;
         distance = distance_from(distance + 1))
      hidden &= ~(1U << (distance - first));
    return hidden;
  }

  TS_PORTABLE bool unseen(Key /*key*/) const { return false; }

 private:
  // The first of 0, 1, 2, 4, ... that is at least `least`.
  TS_PORTABLE static int64_t distance_from(int64_t least) {
    int64_t distance = least > 0 ? 1 : 0;
    while (distance < least) distance *= 2;
    return distance;
  }

  CausalMask<kQueryTile, kKeyTile> causal_;
};

}  // namespace tilesieve
