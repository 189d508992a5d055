// Routed tokens between kernels: bfloat16, sorted by expert, and already as shared memory must hold them. So
// a tile of any height is one plain copy.
#pragma once

#include "moe/weight_layout.h"

namespace tilesieve::moe {

inline constexpr int kGroupRows = 8;  // each expert's rows start a group

inline constexpr int kChunkSpan = 2 * kOctetColumns;

// Every other one of kChunkSpan columns.
struct alignas(16) TokenChunk {
  uint16_t values[kChunkSpan / 2];
};

// One step of eight rows, as two slabs under the 128-byte swizzle. A block is four chunks: two of its even
// columns, then two of its odd ones.
struct TokenGroup {
  static constexpr int kSlabChunks = 8;

  TokenChunk slabs[2][kGroupRows][kSlabChunks];

  TS_PORTABLE TokenChunk* chunk(uint32_t row, uint32_t index) {
    return &slabs[index / kSlabChunks][row][(index ^ row) % kSlabChunks];
  }
};

// Rows that pad a group hold anything; columns that pad a step hold zeros.
struct TokenOperand {
  void* data;  // [steps][groups] of TokenGroup, or for native weights of CodedGroup
  int groups;

  template <class Group = TokenGroup>
  TS_PORTABLE Group* group(int step, uint32_t row) const {
    return static_cast<Group*>(data) + (int64_t{step} * groups + row / kGroupRows);
  }

  // Of the 16 columns around `column`, the even or the odd ones.
  TS_PORTABLE TokenChunk* chunk(uint32_t row, uint32_t column, uint32_t parity) const {
    const uint32_t block = column % kStepColumns / kBlockColumns;
    const uint32_t half = column % kBlockColumns / kChunkSpan;
    return group(static_cast<int>(column / kStepColumns), row)
        ->chunk(row % kGroupRows, 4 * block + 2 * parity + half);
  }
};

}  // namespace tilesieve::moe
