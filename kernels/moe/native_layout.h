// Weights and tokens as Blackwell's sparse FP4 instructions read them. Both generations take the same order.
//
// These instructions keep two of every four pairs, as the format does, so the bytes stay as they are. They
// are only grouped into core matrices: eight rows of 16 bytes, which ldmatrix and descriptors both take
// whole.
#pragma once

#include "moe/token_layout.h"

namespace tilesieve::moe {

inline constexpr int kCoreRows = 8;
inline constexpr int kCoreRowBytes = 16;

// A half of a panel is one warpgroup's, and on sm_100 one instruction's.
inline constexpr int kPanelHalves = 2;
inline constexpr int kHalfRows = kPanelRows / kPanelHalves;
inline constexpr int kHalfBands = kPanelBands / kPanelHalves;

// A warp can reach only a quarter of tensor memory's rows, so its two strips are neighbours.
inline constexpr int kQuarterRows = kHalfRows / kBandStrips;
inline constexpr int kStripRows = 2 * kStripTwins;

struct NativeRow {
  uint32_t half;
  uint32_t row;
};

TS_PORTABLE constexpr NativeRow native_row(uint32_t strip, uint32_t twin, uint32_t side) {
  const uint32_t band = strip / kBandStrips;
  return {band / kHalfBands,
          strip % kBandStrips * kQuarterRows + band % kHalfBands * kStripRows + side * kStripTwins + twin};
}

// One step of one panel, in three planes of the same sizes as weight_layout.h has.

struct alignas(16) NativeCodes {
  static constexpr int kBlockBytes = 2 * kBlockOctets;

  unsigned char cores[kPanelHalves][kHalfRows / kCoreRows][kStepBlocks / 2][kCoreRows][2][kBlockBytes];

  TS_PORTABLE unsigned char* block(NativeRow at, uint32_t block) {
    return cores[at.half][at.row / kCoreRows][block / 2][at.row % kCoreRows][block % 2];
  }
};

// A nibble for each octet.
struct alignas(16) NativePositions {
  uint16_t blocks[kHalfRows][kPanelHalves][kStepBlocks];
};

// Plain e4m3. A row of a core matrix serves four rows of weights, 32 apart.
struct alignas(16) NativeScales {
  unsigned char bytes[kPanelHalves][kQuarterRows][kBandStrips][kStepBlocks];

  TS_PORTABLE unsigned char* of(NativeRow at) {
    return bytes[at.half][at.row % kQuarterRows][at.row / kQuarterRows];
  }
};

static_assert(sizeof(NativeCodes) == sizeof(Codes) && sizeof(NativePositions) == sizeof(Positions) &&
              sizeof(NativeScales) == sizeof(Scales));

// One step of eight tokens in NVFP4, in a TokenGroup's place: a core matrix for each block, and one of
// scales.
//
// Scales are wanted like the weights', but a tile may start at any group. So every row has its own in slot 0,
// and in the other slots copies of those of the rows 32, 64 and 96 further on.
struct alignas(16) CodedGroup {
  static constexpr int kSlots = 4;

  uint32_t codes[kStepBlocks][kGroupRows][kBlockOctets];
  unsigned char scales[kGroupRows][kSlots][kStepBlocks];
};

struct CodedOctet {
  uint32_t codes;       // a nibble for each value, lowest first
  unsigned char scale;  // of its block
};

// Each of a block's four octets writes one copy of the scale.
TS_PORTABLE void store_coded(const TokenOperand& operand, uint32_t row, uint32_t column, CodedOctet octet) {
  static_assert(CodedGroup::kSlots == kBlockOctets);
  const uint32_t block = column % kStepColumns / kBlockColumns;
  const uint32_t index = column % kBlockColumns / kOctetColumns;
  auto* group = operand.group<CodedGroup>(static_cast<int>(column / kStepColumns), row);
  group->codes[block][row % kGroupRows][index] = octet.codes;
  if (row < index * kQuarterRows) return;
  const uint32_t groups_back = index * (kQuarterRows / kGroupRows);
  (group - groups_back)->scales[row % kGroupRows][index][block] = octet.scale;
}

}  // namespace tilesieve::moe
