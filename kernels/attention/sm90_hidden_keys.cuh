// What a partial tile hides from a warp whose rows are queries. Each lane also learns of kShare keys,
// the same in all warps, whether nobody sees them.
#pragma once

#include "attention/hidden_scores.cuh"
#include "attention/seen_keys.h"
#include "attention/sm90_scheduler.cuh"
#include "common/sm90_tile.cuh"

namespace tilesieve {

template <class Mask, int kWidth>
class HiddenKeys : public HiddenByColumn<kWidth> {
 public:
  static_assert(kWidth == Mask::kKeyTile, "every warpgroup takes the whole tile");

  struct Masker {};

  // Comes with K.
  struct Staged {
    typename Mask::Key keys[Mask::kStoresKeys ? kWidth : 1];
  };

  TS_DEVICE void find(const typename Mask::Params& params, const WorkItem& item, int first_row, Visit visit,
                      const Staged& staged) {
    const Mask mask(params, item.batch, item.head);
    const uint32_t blank = Mask::kStoresKeys ? visit.blank() : 0;
    unseen = blank;
    this->gather([&](int index) {
      const auto key =
          Mask::kStoresKeys ? staged.keys[this->slot(index)] : mask.key(visit.tile(), this->slot(index));
      unseen |= mask.unseen(key) << index;
      return mask.hidden_queries(key, item.tile, first_row) | blank;
    });
  }

  static constexpr int first_key = 0;
  uint32_t unseen;
};

// On a grid most tiles are partial, so a spare warp works the bits out, and the consumers look them up.
template <class Mask, int kWidth>
class HiddenGridKeys;

template <int kAxes, int kWidth>
class HiddenGridKeys<NeighborhoodMask<128, 128, kAxes>, kWidth> {
 public:
  using Mask = NeighborhoodMask<128, 128, kAxes>;
  using Staged = SeenKeys<kAxes, kWidth>;
  static constexpr int kShare = Staged::kQuad;

  TS_DEVICE static int slot(int index) { return Staged::slot(index, lane_index()); }

  // Lives in shared memory, and is one warp's.
  class Masker {
   public:
    TS_DEVICE void start(const NeighborhoodParams& params, int query_tile) {
#pragma unroll 1
      for (int i = lane_index(); i < Staged::coordinates(params.queries); i += kWarpSize)
        coordinates_[i] = Staged::coordinate(params, query_tile, i);
    }

    TS_DEVICE void stage(const NeighborhoodParams& params, const WorkItem& item, int key_tile,
                         Staged& staged) const {
#pragma unroll 1
      for (int i = lane_index(); i < Staged::coordinates(params.queries); i += kWarpSize)
        staged.note(params.keys, key_tile, typename Staged::Coordinate(coordinates_[i]));
      __syncwarp();
      const Mask mask(params, item.batch, item.head);
      if (mask.keys().is_extra(key_tile) || mask.may_lack_keys(key_tile)) {
#pragma unroll 1
        for (int index = 0; index < kShare; ++index) {
          const uint32_t bits = __ballot_sync(kAllLanes, mask.has_key(key_tile, slot(index)));
          if (lane_index() == 0) staged.present.of_lane[index] = bits;
        }
      } else if (lane_index() < kShare) {
        staged.present.of_lane[lane_index()] = ~0U;
      }
    }

   private:
    typename Staged::Coordinate coordinates_[Staged::kMostCoordinates];
  };

  TS_DEVICE void find(const NeighborhoodParams& params, const WorkItem&, int first_row, Visit /*visit*/,
                      const Staged& staged) {
    if constexpr (kWidth < Mask::kKeyTile)
      first_key = uniform(staged.first_key(params.queries, first_row & -kWarpgroupRows));
    const uint32_t lane = unhoisted_lane_index();
#pragma unroll
    for (int row = 0; row < 2; ++row)
      seen_[row] = staged.by_query(params.queries, first_row + lane / 4 + 8 * row, lane % 4, first_key);
    unseen = 0;
    if (params.grid.grid_presence.data == nullptr && params.grid.extra_presence.data == nullptr) return;
#pragma unroll
    for (int index = 0; index < kShare; ++index)
      unseen |= (~staged.present.of_lane[index] >> lane & 1) << index;
  }

  template <int kPartColumns>
  TS_DEVICE void fill(Accumulator<kPartColumns>& scores, float value, int part = 0) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int column = 0; column < scores.kOwnColumns; ++column) {
        if ((seen_[row] & 1U << (part * scores.kOwnColumns + column)) == 0) scores(row, column) = value;
      }
    }
  }

  int first_key = 0;  // of the tile's kWidth that this warpgroup multiplies
  uint32_t unseen;

 private:
  uint32_t seen_[2];
};

}  // namespace tilesieve
