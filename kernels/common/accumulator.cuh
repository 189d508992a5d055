// Where the tensor cores leave their sums.
#pragma once

#include "common/warp.cuh"

namespace tilesieve {

inline constexpr int kWarpRows = 16;

// A thread's share of its warp's 16 rows: rows lane / 4 and 8 below, and of every eight columns the pair at
// 2 * (lane % 4). It calls them rows 0 and 1, and numbers its columns from 0.
template <int kColumnCount>
struct Accumulator {
  static constexpr int kColumns = kColumnCount;
  static constexpr int kOwnColumns = kColumns / 4;

#if __CUDACC_VER_MAJOR__ < 13  // which serialises every wgmma if one starts from undefined registers
  float values[2 * kOwnColumns] = {};
#else
  float values[2 * kOwnColumns];
#endif

  TS_DEVICE static int row_in_warp(int row) { return lane_index() / 4 + 8 * row; }
  TS_DEVICE static int first_column() { return 2 * (lane_index() % 4); }
  // Counted from first_column().
  TS_DEVICE static constexpr int column_offset(int column) { return column / 2 * 8 + column % 2; }

  TS_DEVICE float& operator()(int row, int column) { return values[column / 2 * 4 + row * 2 + column % 2]; }

  // Calls visit(value, row, column).
  template <class Visit>
  TS_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kOwnColumns; ++i) visit(values[i], i / 2 % 2, i / 4 * 2 + i % 2);
  }

  TS_DEVICE void scale_rows(const float (&factors)[2]) {
    for_each([&](float& value, int row, int) { value *= factors[row]; });
  }
};

}  // namespace tilesieve
