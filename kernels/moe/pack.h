// Between a checkpoint's order and that of weight_layout.h or native_layout.h, one twin's step at a time.
#pragma once

#include "moe/native_layout.h"

namespace tilesieve::moe {

// A checkpoint's byte of values is a pair of codes, the even column's in the low nibble. In a plain word each
// half is such a byte of side 0 under one of side 1.
TS_PORTABLE constexpr int plain_bit(int field, int bit) { return field % 2 * 8 + field / 2 * 4 + bit; }

// Recursion makes every shift a constant, whatever a compiler chooses to unroll.
template <bool kToPacked, int kBit = 0>
TS_PORTABLE constexpr uint32_t reordered(uint32_t word) {
  constexpr int kPlain = plain_bit(kBit / 4, kBit % 4);
  constexpr int kPacked = code_bit(kBit / 4, kBit % 4);
  constexpr int kFrom = kToPacked ? kPlain : kPacked;
  constexpr int kTo = kToPacked ? kPacked : kPlain;
  const uint32_t moved = (word >> kFrom & 0x00010001) << kTo;
  if constexpr (kBit < 15) return moved | reordered<kToPacked, kBit + 1>(word);
  return moved;
}

// A mask without exactly two bits gets the padding's positions: the tensor cores must never see others.
TS_PORTABLE constexpr uint32_t positions_of(uint32_t mask) {
  constexpr uint64_t kByMask = 0x444e'4dc4'4984'4444;
  return static_cast<uint32_t>(kByMask >> 4 * mask) & 0xf;
}

TS_PORTABLE constexpr uint32_t mask_of(uint32_t positions) {
  return 1U << (positions & 3) | 1U << (positions >> 2);
}

// The byte of scale_pair is a float with three mantissa bits, in which e4m3's subnormals are normal.
inline constexpr uint32_t kScaleBiasGap = 15 << 3;

TS_PORTABLE constexpr uint32_t stored_scale(uint32_t e4m3) {
  constexpr uint64_t kSubnormals = 0x7e7c'7a78'7470'6800;
  return e4m3 < 8 ? static_cast<uint32_t>(kSubnormals >> 8 * e4m3) & 0xff : e4m3 + kScaleBiasGap;
}

TS_PORTABLE constexpr uint32_t checkpoint_scale(uint32_t stored) {
  if (stored >= stored_scale(8)) return stored - kScaleBiasGap;
  return (8 + stored % 8) >> (stored_scale(8) / 8 - stored / 8);
}

// Both forms of the same weights. A tile is one step of one panel, numbered as by PackedMatrix::index.
struct Repacking {
  static constexpr int kTileTwins = kPanelStrips * kStripTwins;

  unsigned char* values;
  unsigned char* mask;
  unsigned char* scales;
  Codes* packed_codes;
  Positions* packed_positions;
  Scales* packed_scales;
  int rows;
  int blocks;  // in a row
  int panels;
  int steps;

  // What a tile holds of the checkpoint.
  struct Tile {
    int64_t index;
    int64_t first_block;  // counted through all rows of all experts
    int rows;
    int blocks;
  };

  TS_PORTABLE Tile tile(int64_t index) const {
    const int block = static_cast<int>(index % steps) * kStepBlocks;
    const int row = static_cast<int>(index / steps % panels) * kPanelRows;
    return {index, (index / steps / panels * rows + row) * blocks + block, rows - row,
            lesser(blocks - block, kStepBlocks)};
  }

  template <bool kToPacked, bool kNative>
  TS_PORTABLE void convert(const Tile& tile, int twin_in_tile) const {
    const int strip = twin_in_tile / kStripTwins;
    const int twin = twin_in_tile % kStripTwins;
    if constexpr (kNative) {
      kToPacked ? pack_natively(tile, strip, twin) : unpack_natively(tile, strip, twin);
    } else {
      kToPacked ? pack_by_lane(tile, strip, twin) : unpack_by_lane(tile, strip, twin);
    }
  }

 private:
  using TwinCodes = uint32_t[kBlockOctets][kStepBlocks];

  TS_PORTABLE void pack_by_lane(const Tile& tile, int strip, int twin) const {
    TwinCodes plain = {};
    uint32_t scale_words[kStepBlocks / 2] = {};
#pragma unroll
    for (int block = 0; block < kStepBlocks; ++block) {
      uint32_t positions = 0;
      uint32_t scale_bytes = 0;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int64_t at = block_index(tile, row_in_panel(strip, twin, side), block);
        const uint32_t scale = scale_at(at);
        scale_bytes |= stored_scale(scale) << (4 + 16 * side);
        positions |= block_positions(at) << 16 * side;
        if (scale == 0) continue;
#pragma unroll
        for (int octet = 0; octet < kBlockOctets; ++octet) {
          const unsigned char* pairs = values + 2 * (at * kBlockOctets + octet);
          plain[octet][block] |= (pairs[0] | uint32_t{pairs[1]} << 16) << 8 * side;
        }
      }
      packed_positions[tile.index].words[strip][twin][block % 2][block / 2] = positions;
      scale_words[block / 2] |= block % 2 == 0 ? scale_bytes : scale_bytes << 8 | scale_bytes >> 24;
    }
    reorder<true>(plain, packed_codes[tile.index].words[strip][twin]);
#pragma unroll
    for (int i = 0; i < kStepBlocks / 2; ++i)
      packed_scales[tile.index].words[strip][twin][i] = scale_words[i];
  }

  TS_PORTABLE void unpack_by_lane(const Tile& tile, int strip, int twin) const {
    TwinCodes plain;
    reorder<false>(packed_codes[tile.index].words[strip][twin], plain);
#pragma unroll
    for (int block = 0; block < kStepBlocks; ++block) {
      const uint32_t positions = packed_positions[tile.index].words[strip][twin][block % 2][block / 2];
      const uint32_t pair = scale_pair(packed_scales[tile.index].words[strip][twin][block / 2], block);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int64_t at = block_index(tile, row_in_panel(strip, twin, side), block);
        if (at < 0) continue;
        scales[at] = checkpoint_scale(pair >> (4 + 16 * side) & 0xff);
        store_mask(at, positions >> 16 * side);
#pragma unroll
        for (int octet = 0; octet < kBlockOctets; ++octet) {
          unsigned char* pairs = values + 2 * (at * kBlockOctets + octet);
          pairs[0] = plain[octet][block] >> 8 * side;
          pairs[1] = plain[octet][block] >> (8 * side + 16);
        }
      }
    }
  }

  // One block of one row, in the native planes.
  struct NativeBlock {
    unsigned char* codes;
    uint16_t* positions;
    unsigned char* scale;
  };

  TS_PORTABLE NativeBlock native_block(const Tile& tile, NativeRow at, int block) const {
    return {reinterpret_cast<NativeCodes*>(packed_codes)[tile.index].block(at, block),
            &reinterpret_cast<NativePositions*>(packed_positions)[tile.index].blocks[at.row][at.half][block],
            reinterpret_cast<NativeScales*>(packed_scales)[tile.index].of(at) + block};
  }

  TS_PORTABLE void pack_natively(const Tile& tile, int strip, int twin) const {
    for (int side = 0; side < 2; ++side) {
#pragma unroll 1
      for (int block = 0; block < kStepBlocks; ++block) {
        const int64_t at = block_index(tile, row_in_panel(strip, twin, side), block);
        const NativeBlock to = native_block(tile, native_row(strip, twin, side), block);
        const uint32_t scale = scale_at(at);
        *to.scale = scale;
        *to.positions = block_positions(at);
        for (int i = 0; i < NativeCodes::kBlockBytes; ++i)
          to.codes[i] = scale == 0 ? 0 : values[at * NativeCodes::kBlockBytes + i];
      }
    }
  }

  TS_PORTABLE void unpack_natively(const Tile& tile, int strip, int twin) const {
    for (int side = 0; side < 2; ++side) {
#pragma unroll 1
      for (int block = 0; block < kStepBlocks; ++block) {
        const int64_t at = block_index(tile, row_in_panel(strip, twin, side), block);
        if (at < 0) continue;
        const NativeBlock from = native_block(tile, native_row(strip, twin, side), block);
        scales[at] = *from.scale;
        store_mask(at, *from.positions);
        for (int i = 0; i < NativeCodes::kBlockBytes; ++i)
          values[at * NativeCodes::kBlockBytes + i] = from.codes[i];
      }
    }
  }

  TS_PORTABLE uint32_t scale_at(int64_t at) const { return at < 0 ? 0 : scales[at] & 0x7fU; }

  // A nibble for each octet.
  TS_PORTABLE uint32_t block_positions(int64_t at) const {
    const uint32_t masks = at < 0 ? 0 : mask[2 * at] | mask[2 * at + 1] << 8;
    uint32_t positions = 0;
#pragma unroll
    for (int octet = 0; octet < kBlockOctets; ++octet)
      positions |= positions_of(masks >> 4 * octet & 0xf) << 4 * octet;
    return positions;
  }

  TS_PORTABLE void store_mask(int64_t at, uint32_t positions) const {
    uint32_t masks = 0;
#pragma unroll
    for (int octet = 0; octet < kBlockOctets; ++octet)
      masks |= mask_of(positions >> 4 * octet & 0xf) << 4 * octet;
    mask[2 * at] = masks;
    mask[2 * at + 1] = masks >> 8;
  }

  template <bool kToPacked>
  TS_PORTABLE static void reorder(const TwinCodes& from, TwinCodes& to) {
#pragma unroll
    for (int octet = 0; octet < kBlockOctets; ++octet) {
#pragma unroll
      for (int block = 0; block < kStepBlocks; ++block)
        to[octet][block] = reordered<kToPacked>(from[octet][block]);
    }
  }

  // Negative in the padding.
  TS_PORTABLE int64_t block_index(const Tile& tile, int row, int block) const {
    return row < tile.rows && block < tile.blocks ? tile.first_block + int64_t{row} * blocks + block : -1;
  }
};

}  // namespace tilesieve::moe
