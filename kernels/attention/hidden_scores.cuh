// Which of a thread's scores a partial tile hides. The bits do not depend on the scores, so they are worked
// out while the tensor cores are busy, and each score then costs one select.
#pragma once

#include "common/sm90_tile.cuh"

namespace tilesieve {

// For the forward pass, where rows are queries and columns are keys.
//
// A mask speaks of one key at a time, and a thread has 32 keys in every 128. So the eight lanes that share
// those keys take four each, for all 16 rows of the warp, and then transpose the bits among themselves.
template <int kKeys>
class HiddenKeys {
 public:
  static constexpr int kShare = ceil_div(kKeys, kWarpSize);

  // The slot of one of the kShare keys that this lane asks the mask about.
  TS_DEVICE static int slot(int index) {
    const int group = lane_index() / 4;
    return index * kWarpSize + group / 2 * 8 + lane_index() % 4 * 2 + group % 2;
  }

  // hidden_rows(index) gives the warp's rows that cannot see the key in slot(index).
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

  TS_DEVICE void fill(Accumulator<kKeys>& scores, float value) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int column = 0; column < scores.kOwnColumns; ++column) {
        if (bits_[row][column / 32] & 1U << column % 32) scores(row, column) = value;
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

// For the backward pass, where rows are keys and columns are queries: the mask's own orientation.
//
// The four lanes that share two rows each hold one of the two keys, and ask about half of the queries.
template <int kQueries>
class HiddenQueries {
 public:
  TS_DEVICE static int key_in_warp() { return Accumulator<kQueries>::row_in_warp(lane_index() % 2); }
  TS_DEVICE static bool is_first_with_key() { return lane_index() % 4 < 2; }

  // hidden_queries(first_slot) gives 32 queries' bits for this lane's key.
  template <class Query>
  TS_DEVICE void gather(Query hidden_queries) {
#pragma unroll
    for (int pair = 0; pair < kWords / 2; ++pair) {
      const uint32_t own = hidden_queries(64 * pair + (is_first_with_key() ? 0 : 32));
#pragma unroll
      for (int source = 0; source < 4; ++source) {
        bits_[source % 2][2 * pair + source / 2] =
            __shfl_sync(kAllLanes, own, source, 4) >> Accumulator<kQueries>::first_column();
      }
    }
  }

  TS_DEVICE void fill(Accumulator<kQueries>& scores, float value) const {
    scores.for_each([&](float& score, int row, int column) {
      const int offset = scores.column_offset(column);
      if (bits_[row][offset / 32] & 1U << offset % 32) score = value;
    });
  }

 private:
  static constexpr int kWords = kQueries / 32;
  static_assert(kQueries % 64 == 0, "lanes ask about words in pairs");

  uint32_t bits_[2][kWords];
};

}  // namespace tilesieve
