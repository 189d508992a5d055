// The prepared form of an interval mask, for one batch entry and one mask head. Its size is linear in tokens.
#pragma once

#include "masks/mask.h"

namespace tilesieve {

inline constexpr int kIntervalKeyTile = 128;

// A plane holds a schedule for each of these query tile heights.
inline constexpr int kIntervalPlans = 2;
TS_PORTABLE constexpr int planned_query_tile(int plan) { return plan == 0 ? 128 : 192; }

// The query rows that cannot see one key. Every interval form reduces to this, causality included.
struct alignas(16) KeyBounds {
  Range upper;
  Range lower;

  // Clamps both intervals to the queries. Two that touch become their union, which makes summaries tighter.
  TS_PORTABLE static KeyBounds hiding(Range upper, Range lower, int query_length) {
    upper = {clamped(upper.begin, 0, query_length), clamped(upper.end, 0, query_length)};
    lower = {clamped(lower.begin, 0, query_length), clamped(lower.end, 0, query_length)};
    if (upper.empty() && lower.begin == 0) upper = lower;
    if (!upper.empty() && !lower.empty() && upper.begin <= lower.end && lower.begin <= upper.end) {
      upper = lower = {lesser(upper.begin, lower.begin), greater(upper.end, lower.end)};
    }
    const Range all = {0, query_length};
    return upper.contains(all) || lower.contains(all) ? hiding_all() : KeyBounds{upper, lower};
  }

  // Also pads the last tile.
  TS_PORTABLE static KeyBounds hiding_all() { return {{0, kIntMax}, {0, kIntMax}}; }
  TS_PORTABLE bool hides_all() const { return upper.end == kIntMax; }
  TS_PORTABLE bool hides(Range rows) const { return upper.contains(rows) || lower.contains(rows); }
};

// One of the two intervals, over the keys of a tile.
struct alignas(16) IntervalSummary {
  Range core;  // rows that it hides from every key
  Range hull;  // spans the rows that it hides from any key

  TS_PORTABLE static IntervalSummary of(Range interval) {
    return {interval, interval.empty() ? Range{kIntMax, 0} : interval};
  }
  TS_PORTABLE IntervalSummary merged(IntervalSummary other) const {
    return {{greater(core.begin, other.core.begin), lesser(core.end, other.core.end)},
            {lesser(hull.begin, other.hull.begin), greater(hull.end, other.hull.end)}};
  }
};

struct KeyTileSummary {
  IntervalSummary upper;
  IntervalSummary lower;

  TS_PORTABLE KeyTileSummary merged(KeyTileSummary other) const {
    return {upper.merged(other.upper), lower.merged(other.lower)};
  }

  TS_PORTABLE KeyBounds cores() const { return {upper.core, lower.core}; }

  TS_PORTABLE Cover cover(Range rows) const {
    if (cores().hides(rows)) return Cover::kHidden;
    return upper.hull.meets(rows) || lower.hull.meets(rows) ? Cover::kPartial : Cover::kFull;
  }

  // The tiles left once the two cores are taken out. Of two gaps in the middle, the wider is left out.
  template <int kQueryTile>
  TS_PORTABLE TileRuns query_tiles(LinearTiling<kQueryTile> queries) const {
    TileRuns runs = TileRuns::of(0, queries.count());
    const auto remove = [&](Range rows) {
      const int begin = greater(ceil_div(rows.begin, kQueryTile), runs.begin);
      const int end = lesser(rows.end >= queries.length ? runs.end : rows.end / kQueryTile, runs.end);
      if (begin >= end) return;
      if (begin == runs.begin) {
        runs.begin = end;
      } else if (end == runs.end) {
        runs.end = begin;
      } else if (end - begin > runs.gap_end - runs.gap_begin) {
        runs.gap_begin = begin;
        runs.gap_end = end;
      }
      runs.gap_begin = clamped(runs.gap_begin, runs.begin, runs.end);
      runs.gap_end = clamped(runs.gap_end, runs.begin, runs.end);
    };
    remove(upper.core);
    remove(lower.core);
    return runs;
  }
};

// Where a plane's arrays start, in 32-bit words. Each plan has room for the smallest planned tile.
struct PlaneLayout {
  int64_t query_tiles;
  int64_t key_tiles;

  TS_PORTABLE PlaneLayout(int query_length, int key_length)
      : query_tiles(ceil_div(query_length, planned_query_tile(0))),
        key_tiles(ceil_div(key_length, kIntervalKeyTile)) {}

  // KeyBounds for each slot of each key tile start at word 0.
  // KeyTileSummary for each key tile.
  TS_PORTABLE int64_t summaries() const { return key_tiles * kIntervalKeyTile * 4; }
  // TileRuns of key tiles for each query tile.
  TS_PORTABLE int64_t key_runs(int plan) const {
    return summaries() + key_tiles * 8 + plan * query_tiles * 4;
  }
  // The query tiles, then the key tiles, in the order in which they are handed out.
  TS_PORTABLE int64_t query_order(int plan) const { return key_runs(kIntervalPlans) + plan * query_tiles; }
  TS_PORTABLE int64_t key_order() const { return query_order(kIntervalPlans); }
  // The orders are padded so that the next plane is aligned too.
  TS_PORTABLE int64_t words() const { return query_order(0) + (query_tiles + key_tiles) * 4; }
};

}  // namespace tilesieve
