// The steps that prepare a mask. Each is the argument of one GPU kernel, and of one loop on the CPU.
//
//   SumLengths or MarkStarts   only for documents that do not come as offsets
//   WriteBounds                the keys' bounds and the key tiles' summaries
//   Schedule                   the query tiles' lists of key tiles, and the hand-out orders
#pragma once

#include "masks/intervals.h"
#include "masks/plane_writer.h"
#include "masks/rules.h"

namespace tilesieve::masks {

// Turns lengths into offsets, which stop at the token count.
struct SumLengths {
  static constexpr int kThreads = 512;

  IntegerView lengths;  // [batch, count / group, group]
  int batch;
  int count;
  int group;
  int tokens;
  int* offsets;  // [batch, count + 1]

  TS_PORTABLE int blocks() const { return batch; }
  TS_PORTABLE int length(int entry, int index) const {
    return at_most(lengths.at(entry, index / group, index % group), tokens);
  }
  TS_PORTABLE int* offsets_of(int entry) const { return offsets + entry * (int64_t{count} + 1); }
  TS_PORTABLE OffsetTable table() const { return {{offsets, {int64_t{count} + 1, 1}, 4}, count, tokens}; }
};

// Marks each token whose position id is not its predecessor's plus one.
struct MarkStarts {
  static constexpr int kThreads = StartBitmap::kChunk;

  IntegerView position_ids;  // [batch, tokens]
  int batch;
  StartBitmap bitmap;

  TS_PORTABLE int blocks() const { return batch * bitmap.chunks(); }

  TS_PORTABLE bool is_start(int entry, int token) const {
    if (token >= bitmap.tokens) return false;
    if (token == 0) return true;
    const auto id = static_cast<uint64_t>(position_ids.at(entry, token));
    return id - static_cast<uint64_t>(position_ids.at(entry, token - 1)) != 1;
  }
};

// Also zeroes the rest of each plane, of which Schedule writes only the part in use.
template <class Rule>
struct WriteBounds {
  static constexpr int kThreads = kIntervalKeyTile;

  Rule rule;
  Planes planes;

  // A plane without keys needs zeroing too.
  TS_PORTABLE int blocks_per_plane() const { return greater(planes.key_tiles(), 1); }
  TS_PORTABLE int blocks() const { return planes.count * blocks_per_plane(); }

  TS_PORTABLE KeyBounds bounds(int plane, int token) const {
    if (token >= planes.key_length) return KeyBounds::hiding_all();
    return rule({plane / planes.heads, plane % planes.heads, token, planes.query_length, planes.key_length});
  }
};

struct Schedule {
  static constexpr int kThreads = 512;
  static constexpr int kTilesPerBlock = kThreads / 32;
  static_assert(kIntervalPlans == 2);

  Planes planes;

  TS_PORTABLE int blocks_of(int plan) const { return ceil_div(planes.query_tiles(plan), kTilesPerBlock); }
  // One block orders the key tiles.
  TS_PORTABLE int blocks_per_plane() const { return blocks_of(0) + blocks_of(1) + 1; }
  TS_PORTABLE int blocks() const { return planes.count * blocks_per_plane(); }
};

// For each query tile and then each key tile, how many of the other side's it meets, over all distinct masks.
struct CountTiles {
  static constexpr int kThreads = 32;

  MaskParams mask;
  int batch;
  int heads;
  int64_t* counts;
  int64_t* reach;  // or null

  TS_PORTABLE int query_tiles() const { return ceil_div(mask.query_length, kMaskBlock); }
  TS_PORTABLE int blocks() const { return query_tiles() + ceil_div(mask.key_length, kMaskBlock); }

  TS_PORTABLE void write(int index, int64_t count) const {
    counts[index] = count;
    if (reach == nullptr || index >= query_tiles()) return;
    TileRuns runs = {};
    for (int plane = 0; plane < batch * heads; ++plane)
      runs = runs_holding(runs, one_mask(plane).key_tiles(index));
    int64_t* edges = reach + int64_t{index} * 4;
    edges[0] = runs.begin;
    edges[1] = runs.gap_begin;
    edges[2] = runs.gap_end;
    edges[3] = runs.end;
  }

  TS_PORTABLE IntervalMask<kMaskBlock, kMaskBlock> one_mask(int plane) const {
    return {mask, plane / heads, plane % heads};
  }

  // Looks at every `step`th candidate.
  TS_PORTABLE int64_t count(int index, int first, int step) const {
    const bool is_query = index < query_tiles();
    const int tile = is_query ? index : index - query_tiles();
    int64_t count = 0;
    for (int plane = 0; plane < batch * heads; ++plane) {
      const auto one = one_mask(plane);
      const TileRuns others = is_query ? one.key_tiles(tile) : one.query_tiles(tile);
      for (int i = first; i < others.size(); i += step)
        if ((is_query ? one.cover(tile, others[i]) : one.cover(others[i], tile)) != Cover::kHidden) ++count;
    }
    return count;
  }
};

// Writes out every pair of a prepared mask.
struct Expand {
  static constexpr int kThreads = 256;

  Planes planes;
  BlockFlags flags;
  int batch;
  int heads;      // the flags may tell more entries and heads apart than the planes do
  bool* visible;  // [batch, heads, queries, keys]

  TS_PORTABLE int64_t rows() const { return int64_t{batch} * heads * planes.query_length; }
  TS_PORTABLE int blocks() const { return at_most(rows(), 1 << 16); }

  // Writes every `step`th pair of a row.
  TS_PORTABLE void write(int64_t row, int first_token, int step) const {
    const auto query = static_cast<int>(row % planes.query_length);
    const auto head = static_cast<int>(row / planes.query_length % heads);
    const auto entry = static_cast<int>(row / planes.query_length / heads);
    const int first_plane = planes.count == planes.heads ? 0 : entry * planes.heads;
    const KeyBounds* keys = planes.bounds(first_plane + head / (heads / planes.heads));
    for (int token = first_token; token < planes.key_length; token += step) {
      visible[row * planes.key_length + token] =
          !keys[token].hides({query, query + 1}) && !flags.hides(entry, head, query, token);
    }
  }
};

}  // namespace tilesieve::masks
