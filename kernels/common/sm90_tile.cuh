// Matrices of 16-bit elements in shared memory and in registers, and the moves between the two.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "common/accumulator.cuh"
#include "common/numbers.cuh"

namespace tilesieve {

inline constexpr int kWarpgroupRows = 64;

inline constexpr int kChunkColumns = 8;
inline constexpr int kSlabChunks = 8;
inline constexpr int kSlabColumns = kSlabChunks * kChunkColumns;

// Slabs of 64 columns under the 128-byte swizzle: what TMA writes and wgmma reads. The last may be only
// partly used. Two e4m3 numbers count as one column.
template <int kRowCount, int kColumnCount>
struct alignas(1024) SharedTile {
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kSlabs = ceil_div(kColumns, kSlabColumns);
  static_assert(kRows % 8 == 0 && kColumns % 16 == 0, "a tile is made of whole blocks of a product");

  cute::uint128_t slabs[kSlabs][kRows][kSlabChunks];

  // The 16 bytes that start at a column.
  TS_DEVICE cute::uint128_t& chunk(uint32_t row, uint32_t column) {
    return slabs[column / kSlabColumns][row][(column / kChunkColumns ^ row) % kSlabChunks];
  }

  TS_DEVICE void zero_row(int row) {
    for (auto& slab : slabs) {
      for (auto& chunk : slab[row]) reinterpret_cast<uint4&>(chunk) = {};
    }
  }
};

// An Accumulator's share in 16 bits, which is also how wgmma takes a left operand from registers.
template <class Element, int kColumns>
struct Fragment {
  static constexpr int kBlocks = kColumns / 16;

  uint32_t blocks[kBlocks][4];

  // Words come in the order of an Accumulator's pairs.
  TS_DEVICE void set(int word, float2 pair) {
    blocks[word / 4][word % 4] = pack_pair<Element>(pair.x, pair.y);
  }

  // A block is 16 columns.
  template <int kSourceColumns>
  TS_DEVICE void pack_block(int block, const Accumulator<kSourceColumns>& source, int source_block) {
    const float* values = source.values + 8 * source_block;
#pragma unroll
    for (int i = 0; i < 4; ++i) set(4 * block + i, {values[2 * i], values[2 * i + 1]});
  }

  TS_DEVICE void pack(const Accumulator<kColumns>& source) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) pack_block(block, source, block);
  }

  TS_DEVICE float operator()(int row, int column) const {
    const float2 pair = unpack_pair<Element>(blocks[column / 4][column / 2 % 2 * 2 + row]);
    return column % 2 == 0 ? pair.x : pair.y;
  }

  template <class Tile>
  TS_DEVICE void load(Tile& tile, int first_row) {
    const uint32_t lane = unhoisted_lane_index();
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      auto& [a, b, c, d] = blocks[i];
      cute::SM75_U32x4_LDSM_N::copy(tile.chunk(first_row + lane % 16, i * 16 + lane / 16 * 8), a, b, c, d);
    }
  }

  TS_DEVICE void store(SharedTile<kWarpRows, kColumns>& tile) const {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const auto& [a, b, c, d] = blocks[i];
      cute::SM90_U32x4_STSM_N::copy(a, b, c, d,
                                    tile.chunk(lane_index() % 16, i * 16 + lane_index() / 16 * 8));
    }
  }

  // Our columns become the tile's rows, and our 16 rows its columns from `first_column`.
  template <class Tile>
  TS_DEVICE void store_block_transposed(int block, Tile& tile, int first_column) const {
    auto* chunk =
        &tile.chunk(lane_index() / 16 * 8 + lane_index() % 8, first_column + lane_index() / 8 % 2 * 8);
    const auto& [a, b, c, d] = blocks[block];
    cute::SM90_U16x8_STSM_T::copy(a, b, c, d, chunk[block * 16 * kSlabChunks]);
  }
};

}  // namespace tilesieve
