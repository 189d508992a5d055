// The two ways in which a warp-level block finds the others that its own tokens meet. Whole warps call the
// methods, and all warps get the same stages.
#pragma once

#include "attention/sm80_params.h"
#include "common/warp.cuh"
#include "masks/span.h"

namespace tilesieve {

struct Stage {
  int rows;  // 0 after the last
  int tile;
  int first;
  bool partial;
  bool extra;  // its tokens are extra keys
};

// What a walk knows of the token in one row of a stage.
template <int kOwnRows, int kAxes>
struct Other {
  static constexpr int kWords = ceil_div(kOwnRows, 32);

  int token;                // -1 for padding, and for a key that may hold anything
  uint32_t hidden[kWords];  // from which own slots, if the stage is partial
  Point<kAxes> point;
};

// Over the tiles of a mask over sequences. A block owns a part of one, and a stage is a part of one.
template <class Mask, SweepShape kShape>
class TileWalk {
 public:
  static constexpr int kGrain = kShape.chunk;
  static constexpr int kParts = kSweepMaskTile / kShape.own_rows();
  static constexpr bool kOwnsKeys = kShape.own_side() == Side::kKeys;
  using Met = Other<kShape.own_rows(), 1>;

  TS_DEVICE static int tile_at(const WalkParams& params, int batch, int head, int rank) {
    const Mask mask(params.mask, batch, head);
    const int tile = kOwnsKeys ? mask.key_tile_at(rank / kParts) : mask.query_tile_at(rank / kParts);
    return tile * kParts + rank % kParts;
  }

  TS_DEVICE TileWalk(const WalkParams& params, int batch, int head, int own_tile)
      : mask_(params.mask, batch, head),
        stage_rows_(params.stage_rows),
        tile_(own_tile / kParts),
        first_slot_(own_tile % kParts * kShape.own_rows()),
        list_(kOwnsKeys ? mask_.query_tiles(tile_) : mask_.key_tiles(tile_)) {}

  TS_DEVICE bool owns_extra() const { return false; }
  TS_DEVICE int own_token(int slot) const {
    return (kOwnsKeys ? mask_.keys() : mask_.queries()).token(tile_, first_slot_ + slot);
  }
  TS_DEVICE bool is_own_key_seen(int slot) const {
    return !mask_.unseen(mask_.key(tile_, first_slot_ + slot));
  }

  // The first follows Stage{}.
  TS_DEVICE Stage after(Stage stage) {
    const auto from = [&](int tile, int first, bool partial) {
      const Range tokens = others().tokens(tile);
      return Stage{lesser(tokens.end - tokens.begin - first, stage_rows_), tile, first, partial, false};
    };
    if (stage.rows > 0) stage = from(stage.tile, stage.first + stage.rows, stage.partial);
    while (stage.rows == 0 && listed_ < list_.size() && own_token(0) >= 0) {
      const int tile = list_[listed_++];
      const Cover cover = kOwnsKeys ? mask_.cover(tile, tile_) : mask_.cover(tile_, tile);
      if (cover != Cover::kHidden) stage = from(tile, 0, cover == Cover::kPartial);
    }
    return stage;
  }

  // Lane i asks about row first_row + i % kRows.
  template <int kRows>
  TS_DEVICE Met meet(const Stage& stage, int first_row) const {
    const int first = stage.first + first_row;
    const int slot = first + lane_index() % kRows;
    Met other = {.token = others().token(stage.tile, slot)};
    if (!stage.partial) return other;
#pragma unroll
    for (int word = 0; word < Met::kWords; ++word) {
      if constexpr (kOwnsKeys) {  // a mask answers for one key at a time
        const auto key = mask_.key(tile_, first_slot_ + 32 * word + lane_index() % kShape.own_rows());
        const uint32_t queries = mask_.hidden_queries(key, stage.tile, first);
#pragma unroll 4
        for (int i = 0; i < kRows; ++i) {
          const uint32_t keys = __ballot_sync(kAllLanes, queries >> i & 1);
          if (lane_index() % kRows == i) other.hidden[word] = keys;
        }
      } else {
        const auto key = mask_.key(stage.tile, slot);
        other.hidden[word] = mask_.hidden_queries(key, tile_, first_slot_ + 32 * word);
        if (mask_.unseen(key)) other.token = -1;
      }
    }
    return other;
  }

  // The rows that this warp's own tokens may meet.
  TS_DEVICE Range warp_rows(const Stage& stage) const { return {0, stage.rows}; }

 private:
  TS_DEVICE auto others() const { return kOwnsKeys ? mask_.queries() : mask_.keys(); }

  Mask mask_;
  int stage_rows_;
  int tile_;
  int first_slot_;
  TileRuns list_;
  int listed_ = 0;
};

// Over a neighborhood. A block owns a box, and its span, all that the box reaches, is staged row by row with
// no padding. So each token is loaded once, and what one warp reaches is a run of them. Extra keys follow the
// span; a block that owns extra keys has all queries instead.
template <int kAxes, SweepShape kShape>
class SpanWalk {
 public:
  static constexpr int kGrain = 16;
  static constexpr Side kOwn = kShape.own_side();
  static constexpr bool kOwnsKeys = kOwn == Side::kKeys;
  using Met = Other<kShape.own_rows(), kAxes>;

  // Extra keys have the most work.
  TS_DEVICE static int tile_at(const WalkParams& params, int /*batch*/, int /*head*/, int rank) {
    const int extra = params.tiles - params.boxes.count;
    return rank < extra ? params.boxes.count + rank : rank - extra;
  }

  TS_DEVICE SpanWalk(const WalkParams& params, int batch, int /*head*/, int own_tile)
      : params_(params),
        batch_(batch),
        tile_(own_tile),
        subgrid_(tiling().subgrid(owns_extra() ? 0 : own_tile)),
        origin_(params.boxes.origin<kAxes>(own_tile)),
        span_(reach(0, kShape.own_rows())),
        size_(subgrid_.holds(origin_) ? span_.size() : 0) {
    warp_run_ = run_of(warp_index() * kShape.warp_rows());
    if (owns_extra()) warp_run_ = {0, size_ = params.grid.tokens()};
  }

  TS_DEVICE const Subgrid<kAxes>& subgrid() const { return subgrid_; }
  TS_DEVICE bool owns_extra() const { return kOwnsKeys && kMayHaveExtra && tiling().is_extra(tile_); }
  TS_DEVICE Point<kAxes> own_point(int slot) const { return params_.boxes.position(origin_, slot); }

  // Extra keys count from 0 here.
  TS_DEVICE int own_token(int slot) const {
    if (!owns_extra()) return subgrid_.holds(own_point(slot)) ? subgrid_.token(own_point(slot)) : -1;
    return tiling().extra_token(tile_, slot) < grid().extra_keys ? tiling().extra_token(tile_, slot) : -1;
  }

  TS_DEVICE bool is_own_key_seen(int slot) const {
    return own_token(slot) >= 0 && presence(owns_extra()).has(batch_, own_token(slot));
  }

  TS_DEVICE Stage after(const Stage& stage) const {
    int first = stage.first + stage.rows;
    const bool extra = stage.extra || (!kOwnsKeys && kMayHaveExtra && first == size_);
    if (extra && !stage.extra) first = 0;
    const int rows = lesser((extra ? grid().extra_keys : size_) - first, params_.stage_rows);
    return {rows, 0, first, true, extra};
  }

  template <int kRows>
  TS_DEVICE Met meet(const Stage& stage, int first_row) const {
    const int row = first_row + lane_index() % kRows;
    Met other = {.token = stage.first + row};
    if (!stage.extra && !owns_extra()) {
      other.point = span_.point(other.token);
      other.token = subgrid_.token(other.point);
      const auto own = subgrid_.template reach<kOwnsKeys ? Side::kQueries : Side::kKeys>(other.point);
#pragma unroll
      for (int word = 0; word < Met::kWords; ++word)
        other.hidden[word] = ~params_.boxes.slots_in(own, origin_, 32 * word);
    }
    if (row < stage.rows && (kOwnsKeys || presence(stage.extra).has(batch_, other.token))) return other;
    other.token = -1;
#pragma unroll
    for (uint32_t& word : other.hidden) word = ~0U;
    return other;
  }

  TS_DEVICE Range warp_rows(const Stage& stage) const {
    if (stage.extra) return {0, stage.rows};
    return {greater(warp_run_.begin - stage.first, 0), lesser(warp_run_.end - stage.first, stage.rows)};
  }

 private:
  static constexpr bool kMayHaveExtra = !kShape.one_stage;

  TS_DEVICE const Neighborhood& grid() const { return params_.grid; }
  TS_DEVICE BoxTiling<kAxes, kShape.own_rows()> tiling() const {
    return {grid(), params_.boxes, grid().extra_keys};
  }
  TS_DEVICE const KeyPresence& presence(bool extra) const {
    return extra ? grid().extra_presence : grid().grid_presence;
  }

  TS_DEVICE Region<kAxes> reach(int first_slot, int slots) const {
    return subgrid_.template reach<kOwn>(own_point(first_slot), own_point(first_slot + slots - 1)).any;
  }

  TS_DEVICE Range run_of(int first_slot) const {
    const Range run = span_.run_of(reach(first_slot, kShape.warp_rows()));
    return {run.begin, subgrid_.holds(own_point(first_slot)) ? run.end : run.begin};
  }

  const WalkParams& params_;
  int batch_;
  int tile_;
  Subgrid<kAxes> subgrid_;
  Point<kAxes> origin_;
  Span<kAxes> span_;
  int size_;
  Range warp_run_;
};

}  // namespace tilesieve
