// What a partial tile hides from a warp's queries in the forward pass. Each lane also learns of kShare keys,
// the same in all warps, whether nobody sees them.
#pragma once

#include "attention/hidden_scores.cuh"

namespace tilesieve {

template <class Mask>
class HiddenKeys : public HiddenByColumn<Mask::kKeyTile> {
 public:
  TS_DEVICE void start_item(const Mask&, int /*query_tile*/, int /*first_row*/) {}

  // `staged` holds the tile's keys, if the mask stores them.
  TS_DEVICE void find(const Mask& mask, const int& query_tile, int first_row, int key_tile,
                      const typename Mask::Key* staged) {
    this->gather([&](int index) {
      const auto key = Mask::kStoresKeys ? staged[this->slot(index)] : mask.key(key_tile, this->slot(index));
      unseen |= mask.unseen(key) << index;
      return mask.hidden_queries(key, query_tile, first_row);
    });
  }

  uint32_t unseen = 0;
};

// A query's window serves a whole item, whereas each key's would have to be worked out for every visit.
template <class Mask>
  requires requires { typename Mask::Query; }
class HiddenKeys<Mask> : public HiddenByRow<Mask::kKeyTile> {
 public:
  static constexpr int kShare = Mask::kKeyTile / kWarpSize;

  TS_DEVICE static int slot(int index) { return index * kWarpSize + lane_index(); }

  TS_DEVICE void start_item(const Mask& mask, int query_tile, int first_row) {
    query_ = mask.query(query_tile, first_row + this->own_row());
  }

  TS_DEVICE void find(const Mask& mask, int /*query_tile*/, int /*first_row*/, int key_tile,
                      const typename Mask::Key*) {
    this->gather([&](int first_slot) { return mask.hidden_keys(query_, key_tile, first_slot); });
    if (!mask.may_lack_keys(key_tile)) return;
#pragma unroll
    for (int index = 0; index < kShare; ++index) unseen |= !mask.has_key(key_tile, slot(index)) << index;
#pragma unroll
    for (int index = 0; index < kShare; ++index)
      this->add(index, __ballot_sync(kAllLanes, unseen >> index & 1));
  }

  uint32_t unseen = 0;

 private:
  typename Mask::Query query_;
};

}  // namespace tilesieve
