// Routed tokens between kernels: bfloat16, sorted by expert, and already as shared memory must hold them. So
// a tile of any height is one plain copy.
#pragma once

#include "moe/weight_layout.h"

namespace tilesieve::moe {

inline constexpr int kGroupRows = 8;  // each expert's rows start a group

// One step of eight rows, as two slabs under the 128-byte swizzle. A block is four chunks of 16 bytes: two of
// its even columns, then two of its odd ones.
struct alignas(16) TokenGroup {
  static constexpr int kSlabChunks = 8;

  uint64_t halves[2][kGroupRows][kSlabChunks][2];

  TS_PORTABLE uint64_t* chunk(uint32_t row, uint32_t index) {
    return halves[index / kSlabChunks][row][(index ^ row) % kSlabChunks];
  }
};

// Rows that pad a group hold anything; columns that pad a step hold zeros.
struct TokenOperand {
  TokenGroup* data;  // [steps][groups]
  int groups;

  TS_PORTABLE TokenGroup* group(int step, uint32_t row) const {
    return data + (int64_t{step} * groups + row / kGroupRows);
  }

  // Where the four even or the four odd values go, of the octet that starts at a column.
  TS_PORTABLE uint64_t& quadruple(uint32_t row, uint32_t column, uint32_t parity) const {
    const uint32_t block = column % kStepColumns / kBlockColumns;
    const uint32_t octet = column % kBlockColumns / kOctetColumns;
    TokenGroup* home = group(static_cast<int>(column / kStepColumns), row);
    return home->chunk(row % kGroupRows, 4 * block + 2 * parity + octet / 2)[octet % 2];
  }
};

}  // namespace tilesieve::moe
