// Packed weights: what each lane of a sparse tensor core needs, in the order in which it needs it.
//
// The format keeps two of every four *pairs* of columns; the tensor cores want two of every four columns. The
// even columns of eight are such a quadruple, and so are the odd ones, with the same two positions. So one
// instruction takes a block of 32 columns, its even ones first, and tokens are stored in that order too.
#pragma once

#include "common/portable.h"

namespace tilesieve::moe {

inline constexpr int kOctetColumns = 8;   // four pairs, of which two survive
inline constexpr int kBlockColumns = 32;  // share a scale
inline constexpr int kStepColumns = 128;  // move together
inline constexpr int kBlockOctets = kBlockColumns / kOctetColumns;
inline constexpr int kStepBlocks = kStepColumns / kBlockColumns;

inline constexpr int kBandRows = 64;    // one warpgroup's product
inline constexpr int kPanelRows = 256;  // share a tile of tokens
inline constexpr int kBandStrips = 4;   // a strip is one warp's 16 rows
inline constexpr int kPanelBands = kPanelRows / kBandRows;
inline constexpr int kPanelStrips = kPanelBands * kBandStrips;

// A strip is eight twins, each held by four lanes. A twin's two rows are 32 apart, so that they are the gate
// and up rows of one channel.
inline constexpr int kStripTwins = 8;
inline constexpr int kTwinDistance = kBandRows / 2;

TS_PORTABLE constexpr int row_in_panel(int strip, int twin, int side) {
  return strip / kBandStrips * kBandRows + side * kTwinDistance + strip % kBandStrips * kStripTwins + twin;
}

// One step of one panel lies in three planes. Each word serves both rows of a twin.

struct alignas(16) Codes {
  uint32_t words[kPanelStrips][kStripTwins][kBlockOctets][kStepBlocks];
};

// Block b is at [b % 2][b / 2]. Side s has the low or high 16 bits, and there a nibble for each octet.
struct alignas(16) Positions {
  uint32_t words[kPanelStrips][kStripTwins][2][kStepBlocks / 2];
};

// Blocks 2 i and 2 i + 1 are in word i.
struct alignas(16) Scales {
  uint32_t words[kPanelStrips][kStripTwins][kStepBlocks / 2];
};

// Each plane is [experts][panels][steps]. Padding has zero codes, zero scales and kPaddingPositions.
struct PackedMatrix {
  const Codes* codes;
  const Positions* positions;
  const Scales* scales;
  int panels;
  int steps;

  TS_PORTABLE int64_t index(int expert, int panel, int step) const {
    return (int64_t{expert} * panels + panel) * steps + step;
  }
};

// A nibble is first | second << 2, the numbers of the two surviving pairs, with first < second.
inline constexpr uint32_t kPaddingPositions = 0x44444444;

// A word of codes holds an octet's first surviving pair in its low half and the second in its high half. A
// half has four fields, numbered side + 2 * (column % 2) like the instruction's registers. These are the bits
// of a field's (m, e0, e1, sign), chosen so that code_field is short.
TS_PORTABLE constexpr int code_bit(int field, int bit) {
  constexpr int kBits[4][4] = {{6, 7, 8, 15}, {3, 4, 5, 12}, {0, 1, 2, 9}, {13, 14, 10, 11}};
  return kBits[field][bit];
}

// Both halves' codes as bfloat16 numbers, times 2^-126.
TS_PORTABLE constexpr uint32_t code_field(uint32_t word, int field) {
  constexpr uint32_t kSignAndMagnitude = 0x81c081c0;
  if (field < 3) return word << 3 * field & kSignAndMagnitude;
  // The product is three copies that do not overlap. Each puts some of the bits in place.
  return (word >> 7 & 0x00d800d8) * (1 | 1 << 5 | 1 << 11) & kSignAndMagnitude;
}

// Every e4m3 scale but zero, times 2^119, is the bfloat16 number 0x7000 | byte << 4 for some byte. Those
// bytes are stored, at bit 4 + 16 * side of a word that is then rotated left by 8 for an odd block. A zero
// scale is stored as byte 0, over zero codes. Returns both sides' scales.
TS_PORTABLE uint32_t scale_pair(uint32_t word, int block) {
  const uint32_t aligned = block % 2 == 0 ? word : word >> 8 | word << 24;
#ifdef __CUDA_ARCH__
  uint32_t pair;  // the compiler would spend two instructions
  asm("lop3.b32 %0, %1, 0x0ff00ff0, 0x70007000, 0xea;" : "=r"(pair) : "r"(aligned));
  return pair;
#else
  return (aligned & 0x0ff00ff0) | 0x70007000;
#endif
}

// A field times its scale is exactly the weight divided by this.
inline constexpr float kWeightShortfall = 128;

}  // namespace tilesieve::moe
