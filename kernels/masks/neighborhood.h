// The mask type of neighborhood attention, whose tiles are boxes.
#pragma once

#include "masks/boxes.h"

namespace tilesieve {

// A walk from key tiles needs their boxes fixed. For a walk from query tiles they may float, and each query
// tile's then start where its windows do.
struct NeighborhoodParams {
  Neighborhood grid;
  Boxes queries;
  Boxes keys;
  BoxOrder query_order;
  BoxOrder key_order;
};

// kAxes is at least the grid's rank. The parameters must outlive the mask.
template <int kQueryTileSize, int kKeyTileSize, int kAxes = kGridAxes>
class NeighborhoodMask {
 public:
  static constexpr int kQueryTile = kQueryTileSize;
  static constexpr int kKeyTile = kKeyTileSize;
  static constexpr bool kStoresKeys = false;
  using Params = NeighborhoodParams;
  using Key = Region<kAxes>;  // the queries that see it

  // Some boxes, and then a run of tiles.
  struct Tiles {
    BoxList<kAxes> boxes;
    Range run;

    TS_PORTABLE int size() const { return boxes.size() + run.end - run.begin; }
    TS_PORTABLE int operator[](int index) const {
      return index < boxes.size() ? boxes[index] : run.begin + index - boxes.size();
    }
  };

  TS_PORTABLE NeighborhoodMask(const Params& params, int batch, int /*head*/)
      : params_(params), batch_(batch) {}

  TS_PORTABLE BoxTiling<kAxes, kQueryTile> queries() const { return {grid(), params_.queries, 0}; }
  TS_PORTABLE BoxTiling<kAxes, kKeyTile> keys() const { return {grid(), params_.keys, grid().extra_keys}; }

  TS_PORTABLE Tiles key_tiles(int query_tile) const {
    return {boxes_met<Side::kQueries>(queries(), query_tile, params_.keys, false),
            {params_.keys.count, keys().count()}};
  }

  TS_PORTABLE Tiles query_tiles(int key_tile) const {
    const bool extra = keys().is_extra(key_tile);
    return {boxes_met<Side::kKeys>(keys(), extra ? 0 : key_tile, params_.queries, extra),
            {0, extra ? queries().count() : 0}};
  }

  TS_PORTABLE Cover cover(int query_tile, int key_tile) const {
    if (keys().is_extra(key_tile)) {
      const bool whole = keys().extra_token(key_tile, kKeyTile) <= grid().extra_keys;
      return whole && !may_lack_keys(key_tile) ? Cover::kFull : Cover::kPartial;
    }
    const Subgrid<kAxes> subgrid = queries().subgrid(query_tile);
    const Point<kAxes> first = queries().position(query_tile, 0);
    const auto [any, all] =
        subgrid.template reach<Side::kQueries>(first, queries().position(query_tile, kQueryTile - 1));
    const Point<kAxes> origin = keys().position(key_tile, 0);
    bool meets =
        subgrid.holds(first) && queries().subgrid_number(query_tile) == keys().subgrid_number(key_tile);
    bool full = !may_lack_keys(key_tile);
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const Range box = {origin.at[a], origin.at[a] + params_.keys.axes[a].extent};
      meets &= any.along[a].meets(box);
      full &= all.along[a].contains(box);
    }
    if (!meets) return Cover::kHidden;
    return full ? Cover::kFull : Cover::kPartial;
  }

  TS_PORTABLE int query_tile_at(int rank) const { return params_.query_order[rank]; }
  // Extra keys meet every query.
  TS_PORTABLE int key_tile_at(int rank) const {
    const int extra = keys().extra_tiles();
    return rank < extra ? params_.keys.count + rank : params_.key_order[rank - extra];
  }

  TS_PORTABLE Key key(int key_tile, int slot) const {
    const bool extra = keys().is_extra(key_tile);
    Key key = everywhere(true);
    if (!extra) key = keys().subgrid(key_tile).template reach<Side::kKeys>(keys().position(key_tile, slot));
    return has_key(key_tile, slot) ? key : everywhere(false);
  }

  TS_PORTABLE uint32_t hidden_queries(const Key& key, int query_tile, int first_slot) const {
    return ~params_.queries.slots_in(key, params_.queries.origin<kAxes>(query_tile), first_slot);
  }

  TS_PORTABLE bool unseen(const Key& key) const { return key.along[0].empty(); }

  TS_PORTABLE bool may_lack_keys(int key_tile) const { return presence(key_tile).data != nullptr; }

  TS_PORTABLE bool has_key(int key_tile, int slot) const {
    const int token = keys().token(key_tile, slot);
    return token >= 0 &&
           presence(key_tile).has(batch_, keys().is_extra(key_tile) ? token - grid().tokens() : token);
  }

 private:
  TS_PORTABLE const Neighborhood& grid() const { return params_.grid; }

  TS_PORTABLE const KeyPresence& presence(int key_tile) const {
    return keys().is_extra(key_tile) ? grid().extra_presence : grid().grid_presence;
  }

  TS_PORTABLE static Key everywhere(bool seen) {
    Key key;
#pragma unroll
    for (Range& range : key.along) range = {0, seen ? kMaxTokens : 0};
    return key;
  }

  // The last tiles of a short dilation group may be all padding, and then meet nothing.
  template <Side kSide, int kSlots>
  TS_PORTABLE static BoxList<kAxes> boxes_met(const BoxTiling<kAxes, kSlots>& own, int tile,
                                              const Boxes& others, bool none) {
    const Subgrid<kAxes> subgrid = own.subgrid(tile);
    const Point<kAxes> first = own.position(tile, 0);
    const auto reach = subgrid.template reach<kSide>(first, own.position(tile, kSlots - 1));
    return {others, own.subgrid_number(tile), reach.any, none || !subgrid.holds(first)};
  }

  const Params& params_;
  int batch_;
};

}  // namespace tilesieve
