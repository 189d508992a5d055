// Which of a thread's scores a partial tile hides. The bits do not depend on the scores, so they are worked
// out while the tensor cores are busy, and each score then costs one select.
#pragma once

#include "common/accumulator.cuh"

namespace tilesieve {

// For a mask that speaks of one column at a time, as most do in the forward pass, where columns are keys.
//
// A thread has 32 columns in every 128. So the eight lanes that share them take four each, for all 16 rows of
// the warp, and then transpose the bits among themselves.
template <int kColumns>
class HiddenByColumn {
 public:
  static constexpr int kShare = ceil_div(kColumns, kWarpSize);

  // The slot of one of the kShare columns that this lane asks the mask about.
  TS_DEVICE static int slot(int index) {
    const int group = lane_index() / 4;
    return index * kWarpSize + group / 2 * 8 + lane_index() % 4 * 2 + group % 2;
  }

  // hidden_rows(index) gives the warp's rows that cannot see the column in slot(index).
  template <class HiddenRows>
  TS_DEVICE void gather(HiddenRows hidden_rows) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const auto rows = [&](int byte) { return 4 * word + byte < kShare ? hidden_rows(4 * word + byte) : 0; };
      const uint32_t front = __byte_perm(rows(0), rows(1), 0x5140);
      const uint32_t back = __byte_perm(rows(2), rows(3), 0x5140);
      bits_[0][word] = transpose_bytes(__byte_perm(front, back, 0x5410));
      bits_[1][word] = transpose_bytes(__byte_perm(front, back, 0x7632));
    }
  }

  // The scores may be one of several equal parts of the tile's.
  template <int kPartColumns>
  TS_DEVICE void fill(Accumulator<kPartColumns>& scores, float value, int part = 0) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int column = 0; column < scores.kOwnColumns; ++column) {
        const int bit = part * scores.kOwnColumns + column;
        if (bits_[row][bit / 32] & 1U << bit % 32) scores(row, column) = value;
      }
    }
  }

 private:
  static constexpr int kWords = ceil_div(kShare, 4);

  // In each byte, bit i of lane group g becomes bit g of lane group i.
  TS_DEVICE static uint32_t transpose_bytes(uint32_t bits) {
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) {
      const uint32_t low_half = ~0U / ((1U << distance) + 1);  // 0x5555..., 0x3333..., 0x0f0f...
      const bool upper = (lane_index() / 4 & distance) != 0;
      const uint32_t theirs = __shfl_xor_sync(kAllLanes, bits, 4 * distance);
      const uint32_t kept = upper ? ~low_half : low_half;
      bits = (bits & kept) | (__funnelshift_l(theirs, theirs, upper ? -distance : distance) & ~kept);
    }
    return bits;
  }

  uint32_t bits_[2][kWords];
};

// For a mask that speaks of one row at a time, as all do in the backward pass, where rows are keys.
//
// The four lanes that share two rows each hold one of the two, and ask about half of the columns.
template <int kColumns>
class HiddenByRow {
 public:
  TS_DEVICE static int own_row() { return Accumulator<kColumns>::row_in_warp(lane_index() % 2); }
  TS_DEVICE static bool is_first_with_row() { return lane_index() % 4 < 2; }

  // hidden_columns(first_slot) gives 32 columns' bits for this lane's row.
  template <class HiddenColumns>
  TS_DEVICE void gather(HiddenColumns hidden_columns) {
#pragma unroll
    for (int pair = 0; pair < kWords / 2; ++pair) {
      const uint32_t own = hidden_columns(64 * pair + (is_first_with_row() ? 0 : 32));
#pragma unroll
      for (int source = 0; source < 4; ++source) {
        bits_[source % 2][2 * pair + source / 2] =
            __shfl_sync(kAllLanes, own, source, 4) >> Accumulator<kColumns>::first_column();
      }
    }
  }

  TS_DEVICE void fill(Accumulator<kColumns>& scores, float value) const {
    scores.for_each([&](float& score, int row, int column) {
      const int offset = scores.column_offset(column);
      if (bits_[row][offset / 32] & 1U << offset % 32) score = value;
    });
  }

 private:
  static constexpr int kWords = kColumns / 32;
  static_assert(kColumns % 64 == 0, "lanes ask about words in pairs");

  uint32_t bits_[2][kWords];
};

}  // namespace tilesieve
