// What the attention engine asks of a mask. The GPU kernels, the CPU back end and the tests share this code.
#pragma once

#include "common/divisor.h"

namespace tilesieve {

// Leaves room for a tile's overhang in 32-bit token arithmetic.
inline constexpr int kMaxTokens = 1 << 30;

// Half open; empty if begin >= end.
struct Range {
  int begin;
  int end;

  TS_PORTABLE bool empty() const { return begin >= end; }
  TS_PORTABLE bool contains(Range other) const { return begin <= other.begin && other.end <= end; }
  TS_PORTABLE bool meets(Range other) const { return greater(begin, other.begin) < lesser(end, other.end); }
  // Bit i says whether first + i lies in the range.
  TS_PORTABLE uint32_t bits(int first) const { return low_bits(end - first) & ~low_bits(begin - first); }
};

// kHidden and kFull are promises about every pair of a tile; kPartial promises nothing. A tile that overhangs
// the keys is never kFull. Slots past the last query may count either way.
enum class Cover : cuda::std::uint8_t { kHidden, kPartial, kFull };

// A list of tiles: [begin, end) less [gap_begin, gap_end), with begin <= gap_begin <= gap_end <= end.
struct alignas(16) TileRuns {
  int begin;
  int gap_begin;
  int gap_end;
  int end;

  TS_PORTABLE static TileRuns of(int begin, int end) { return {begin, end, end, end}; }
  TS_PORTABLE int size() const { return end - begin - (gap_end - gap_begin); }
  TS_PORTABLE int operator[](int index) const {
    const int tile = begin + index;
    return tile < gap_begin ? tile : tile + (gap_end - gap_begin);
  }
};

// A sequence cut into tiles of consecutive tokens.
template <int kSize>
struct LinearTiling {
  int length;

  TS_PORTABLE int size() const { return length; }
  TS_PORTABLE int count() const { return ceil_div(length, kSize); }
  // Where the copy engine finds the tile.
  TS_PORTABLE int origin(int tile) const { return tile * kSize; }
  // The token in a slot of a tile, or -1 if the slot is padding.
  TS_PORTABLE int token(int tile, int slot) const {
    return origin(tile) + slot < length ? origin(tile) + slot : -1;
  }
  TS_PORTABLE Range tokens(int tile) const { return {origin(tile), lesser(origin(tile) + kSize, length)}; }
};

inline constexpr int kMaskBlock = 128;

// A flag for each square of kMaskBlock queries by as many keys; 0 hides it. Strides count flags.
struct BlockFlags {
  const unsigned char* data;  // null if there are none
  int64_t batch_stride;
  int64_t plane_stride;
  int64_t query_stride;
  int64_t key_stride;
  Divisor heads_per_plane;

  TS_PORTABLE bool hides(int batch, int head, int query, int key) const {
    return data != nullptr && data[batch * batch_stride + head / heads_per_plane * plane_stride +
                                   query / kMaskBlock * query_stride + key / kMaskBlock * key_stride] == 0;
  }
};

// Describes the masks of all batch entries and heads of a call over sequences.
struct MaskParams {
  int query_length;
  int key_length;
  // For interval masks: one prepared plane for each batch entry and mask head.
  const int* planes;
  int64_t batch_stride;  // in words; 0 if the batch shares its planes
  int64_t plane_stride;
  Divisor heads_per_plane;  // consecutive query heads that read one plane
  BlockFlags blocks;        // only beside an interval mask, and only for tiles that lie within one block
};

// The mask of one batch entry and one query head, cut into tiles of kQueryTile x kKeyTile slots.
template <class M>
concept AttentionMask =
    requires(const M mask, const typename M::Params params, const typename M::Key key, int i) {
      M(params, /*batch=*/i, /*head=*/i);
      M::kQueryTile;
      M::kKeyTile;

      // Where tiles lie: tilings with size(), count(), origin(tile) and token(tile, slot).
      mask.queries().token(i, i);
      mask.keys().token(i, i);

      // Lists, with size() and operator[], that hold every tile that is not hidden. They may hold hidden ones
      // too.
      mask.key_tiles(/*query_tile=*/i)[i];
      mask.query_tiles(/*key_tile=*/i)[i];
      mask.cover(/*query_tile=*/i, /*key_tile=*/i);

      // Permutations of the tiles that put long work first.
      mask.query_tile_at(/*rank=*/i);
      mask.key_tile_at(/*rank=*/i);

      // Inside a partial tile. Bit b of hidden_queries says that query slot first_slot + b cannot see the
      // key; a padding slot's key is hidden from all.
      mask.key(/*key_tile=*/i, /*slot=*/i);
      mask.hidden_queries(key, /*query_tile=*/i, /*first_slot=*/i);

      // True for a real key that no query sees. Its K and V may hold anything, NaN included. Only a mask
      // that stores keys, or lies on a grid, may have such keys.
      mask.unseen(key);

      // If true, a tile's Keys are an array at stored_keys(key_tile), which kernels stage in shared memory.
      M::kStoresKeys;
    };

}  // namespace tilesieve
