// What a partial tile hides from a warp's queries in the forward pass. Each lane also learns of kShare keys,
// the same in all warps, whether nobody sees them.
#pragma once

#include "attention/hidden_scores.cuh"
#include "attention/sm90_scheduler.cuh"

namespace tilesieve {

template <class Mask>
class HiddenKeys : public HiddenByColumn<Mask::kKeyTile> {
 public:
  struct RowNote {};

  TS_DEVICE static void start_item(const Mask&, const WorkItem&, int /*first_row*/, RowNote*) {}

  template <class Tiling>
  TS_DEVICE static int token(Tiling queries, int tile, int row, const RowNote*) {
    return queries.token(tile, row);
  }

  // `staged` holds the tile's keys, if the mask stores them.
  TS_DEVICE void find(const Mask& mask, const WorkItem& item, int first_row, int key_tile,
                      const typename Mask::Key* staged, const RowNote*) {
    this->gather([&](int index) {
      const auto key = Mask::kStoresKeys ? staged[this->slot(index)] : mask.key(key_tile, this->slot(index));
      unseen |= mask.unseen(key) << index;
      return mask.hidden_queries(key, item.tile, first_row);
    });
  }

  uint32_t unseen = 0;
};

// A query's window serves a whole item, whereas each key's would have to be worked out for every visit.
template <class Mask>
  requires requires { typename Mask::Query; }
class HiddenKeys<Mask> {
 public:
  static constexpr int kShare = Mask::kKeyTile / kWarpSize;

  TS_DEVICE static int slot(int index) { return index * kWarpSize + lane_index(); }

  // There are no registers to keep these in.
  struct RowNote {
    typename Mask::Query window;
    int token;
  };

  TS_DEVICE static void start_item(const Mask& mask, const WorkItem& item, int first_row, RowNote* notes) {
    const int row = unhoisted(first_row + lane_index());
    if (lane_index() < kWarpRows)
      notes[row] = {mask.query(item.tile, row), mask.queries().token(item.tile, row)};
    __syncwarp();
  }

  template <class Tiling>
  TS_DEVICE static int token(Tiling, int /*tile*/, int row, const RowNote* notes) {
    return notes[row].token;
  }

  TS_DEVICE void find(const Mask& mask, const WorkItem&, int first_row, int key_tile,
                      const typename Mask::Key*, const RowNote* notes) {
    const auto query = notes[first_row + ByRow::own_row()].window;
    ByRow window;
    window.gather([&](int first_slot) { return mask.hidden_keys(query, key_tile, first_slot); });
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      bits_[row] = 0;
#pragma unroll
      for (int word = 0; word < kShare; ++word) bits_[row] |= own_columns(window.bits(row, word), word);
    }
    if (!mask.may_lack_keys(key_tile)) return;
#pragma unroll 1
    for (int word = 0; word < kShare; ++word) {
      const bool missing = !mask.has_key(key_tile, slot(word));
      const uint32_t columns = own_columns(__ballot_sync(kAllLanes, missing) >> Scores::first_column(), word);
      bits_[0] |= columns;
      bits_[1] |= columns;
      unseen |= missing << word;
    }
  }

  TS_DEVICE void fill(Accumulator<Mask::kKeyTile>& scores, float value) const {
    scores.for_each([&](float& score, int row, int column) {
      const int offset = Scores::column_offset(column);
      if (bits_[row] & own_columns(1U << offset % 32, offset / 32)) score = value;
    });
  }

  uint32_t unseen = 0;

 private:
  using ByRow = HiddenByRow<Mask::kKeyTile>;
  using Scores = Accumulator<Mask::kKeyTile>;

  // A thread has two of every eight columns, so four words' worth interleave in one register.
  TS_DEVICE static uint32_t own_columns(uint32_t bits, int word) { return (bits & 0x03030303) << 2 * word; }

  uint32_t bits_[2];
};

}  // namespace tilesieve
