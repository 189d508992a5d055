// A matrix in shared memory, for cp.async and ldmatrix.
#pragma once

#include "common/portable.h"

namespace tilesieve {

// Each row's runs of 16 bytes are permuted so that any eight consecutive rows of a column lie in different
// banks. Padding would do that too, but a cp.async to a misaligned row reads half as much again from L2.
template <class ElementType, int kColumnCount>
struct SharedRows {
  using Element = ElementType;
  static constexpr int kColumns = kColumnCount;
  static constexpr uint32_t kRowBytes = kColumns * sizeof(Element);
  static constexpr uint32_t kPermutedBytes = lesser(kRowBytes & -kRowBytes, 128U);
  static_assert(kRowBytes % 32 == 0, "a product takes 32 bytes of a row at a time");

  uint32_t start;  // a multiple of 128
  uint32_t first_row = 0;

  // Lanes work out a place once, and then all move by the same constants.
  struct Place {
    uint32_t address;

    // `rows` is a multiple of 8, and `columns` a multiple of a power of two above the place's column.
    TS_DEVICE uint32_t moved(uint32_t rows, uint32_t columns) const {
      const uint32_t bytes = columns * sizeof(Element);
      return (address ^ bytes % kPermutedBytes) + bytes / kPermutedBytes * kPermutedBytes + rows * kRowBytes;
    }

    template <class T>
    TS_DEVICE T& get(uint32_t rows, uint32_t columns) const {
      return *static_cast<T*>(__cvta_shared_to_generic(moved(rows, columns)));
    }
  };

  TS_DEVICE SharedRows from_row(uint32_t row) const { return {start, first_row + row}; }

  TS_DEVICE Place at(uint32_t row, uint32_t column) const {
    row += first_row;
    const uint32_t flipped = row / (128 / kPermutedBytes) * 16 % kPermutedBytes;
    return {start + row * kRowBytes + (column * uint32_t{sizeof(Element)} ^ flipped)};
  }
};

}  // namespace tilesieve
