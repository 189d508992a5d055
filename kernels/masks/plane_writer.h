// The parts of a plane, as preparation writes them on either device.
#pragma once

#include "masks/integers.h"
#include "masks/interval_plane.h"

namespace tilesieve::masks {

// Collects the key tiles that a query tile visits: from the first to the last, less the widest gap.
class RunsBuilder {
 public:
  // Bit i of `visible` stands for tile first + i. Calls come in rising order of `first`.
  TS_PORTABLE void add(int first, uint32_t visible) {
    while (visible != 0) {
      const int begin = lowest_bit(visible);
      const uint32_t hidden_after = ~visible & ~low_bits(begin);
      const int end = hidden_after == 0 ? 32 : lowest_bit(hidden_after);
      extend(first + begin, first + end);
      visible &= ~low_bits(end);
    }
  }

  TS_PORTABLE TileRuns runs() const { return runs_; }

 private:
  TS_PORTABLE void extend(int begin, int end) {
    if (runs_.end == 0) {
      runs_.begin = runs_.gap_begin = runs_.gap_end = begin;
    } else if (begin - runs_.end > runs_.gap_end - runs_.gap_begin) {
      runs_.gap_begin = runs_.end;
      runs_.gap_end = begin;
    }
    runs_.end = end;
  }

  TileRuns runs_ = {};
};

// From the first tile of either list to the last, less the widest gap that both leave.
TS_PORTABLE TileRuns runs_holding(TileRuns a, TileRuns b) {
  if (a.size() == 0) return b;
  if (b.size() == 0) return a;
  TileRuns both = TileRuns::of(lesser(a.begin, b.begin), greater(a.end, b.end));
  const auto gap = [&](TileRuns runs, int which) {
    if (which == 0) return Range{both.begin, runs.begin};
    return which == 1 ? Range{runs.gap_begin, runs.gap_end} : Range{runs.end, both.end};
  };
  for (int pair = 0; pair < 9; ++pair) {
    const int begin = greater(gap(a, pair / 3).begin, gap(b, pair % 3).begin);
    const int end = lesser(gap(a, pair / 3).end, gap(b, pair % 3).end);
    if (end - begin > both.gap_end - both.gap_begin) both = {both.begin, begin, end, both.end};
  }
  return both;
}

// Tiles are handed out by class, class 0 first, and keep their order within a class so that neighbours share
// K and V in L2. Work up to 8 tiles is one class, and each octave above that has four.
inline constexpr int kWorkClasses = 96;

TS_PORTABLE int work_class(int tiles) {
  if (tiles <= 8) return kWorkClasses - 1;
  const int octave = highest_bit(tiles - 1);
  const int quarter = ((tiles - 1) >> (octave - 2)) % 4;
  return kWorkClasses - 2 - ((octave - 3) * 4 + quarter);
}

// An order sorts `count` candidates by class into `ranks`. Query tiles line up last first.
struct QueryOrder {
  const TileRuns* key_runs;
  int count;
  int* ranks;

  TS_PORTABLE int candidate(int position) const { return count - 1 - position; }
  TS_PORTABLE int class_of(int tile) const { return work_class(key_runs[tile].size()); }
};

struct KeyOrder {
  static constexpr int kQueryTile = 128;  // the unit of a key tile's work

  const KeyTileSummary* summaries;
  int query_length;
  int count;
  int* ranks;

  TS_PORTABLE static int candidate(int position) { return position; }
  TS_PORTABLE int class_of(int tile) const {
    return work_class(summaries[tile].query_tiles(LinearTiling<kQueryTile>{query_length}).size());
  }
};

// The planes of one mask. Plane p serves batch entry p / heads and mask head p % heads.
struct Planes {
  int* storage;
  int count;
  int heads;
  int query_length;
  int key_length;

  TS_PORTABLE PlaneLayout layout() const { return {query_length, key_length}; }
  TS_PORTABLE int key_tiles() const { return ceil_div(key_length, kIntervalKeyTile); }
  TS_PORTABLE int query_tiles(int plan) const { return ceil_div(query_length, planned_query_tile(plan)); }

  // The rows of `tiles` query tiles from `first` on.
  TS_PORTABLE Range rows(int plan, int first, int tiles = 1) const {
    const int height = planned_query_tile(plan);
    return {first * height, lesser((first + tiles) * height, query_length)};
  }

  TS_PORTABLE int* words(int plane) const { return storage + plane * layout().words(); }
  TS_PORTABLE KeyBounds* bounds(int plane) const { return reinterpret_cast<KeyBounds*>(words(plane)); }
  TS_PORTABLE KeyTileSummary* summaries(int plane) const {
    return reinterpret_cast<KeyTileSummary*>(words(plane) + layout().summaries());
  }
  TS_PORTABLE TileRuns* key_runs(int plane, int plan) const {
    return reinterpret_cast<TileRuns*>(words(plane) + layout().key_runs(plan));
  }
  TS_PORTABLE QueryOrder query_order(int plane, int plan) const {
    return {key_runs(plane, plan), query_tiles(plan), words(plane) + layout().query_order(plan)};
  }
  TS_PORTABLE KeyOrder key_order(int plane) const {
    return {summaries(plane), query_length, key_tiles(), words(plane) + layout().key_order()};
  }

  // A word of the padding after the orders, lent to the GPU as a counter that starts and ends at zero.
  TS_PORTABLE uint32_t* arrivals(int plane, int plan) const {
    return reinterpret_cast<uint32_t*>(words(plane) + layout().words() - 1 - plan);
  }
};

}  // namespace tilesieve::masks
