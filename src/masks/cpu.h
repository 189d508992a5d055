// Runs the steps of preparation on the CPU. The words that it writes are those that the GPU writes.
#pragma once

#include <algorithm>

#include "masks/steps.h"
#include "runtime/parallel.h"

namespace tilesieve::masks {

struct Cpu {
  static void run(const SumLengths& step);
  static void run(const MarkStarts& step);
  static void run(const Schedule& step);
  static void run(const CountTiles& step);
  static void run(const Expand& step);

  template <class Rule>
  static void run(const WriteBounds<Rule>& step) {
    const Planes& planes = step.planes;
    const PlaneLayout layout = planes.layout();
    for_each_tile(planes.count, planes.key_tiles(), [&](int plane, int tile) {
      KeyTileSummary summary{};
      for (int slot = 0; slot < kIntervalKeyTile; ++slot) {
        const int token = tile * kIntervalKeyTile + slot;
        const KeyBounds bounds = planes.bounds(plane)[token] = step.bounds(plane, token);
        const KeyTileSummary own = {IntervalSummary::of(bounds.upper), IntervalSummary::of(bounds.lower)};
        summary = slot == 0 ? own : summary.merged(own);
      }
      planes.summaries(plane)[tile] = summary;
    });
    for (int plane = 0; plane < planes.count; ++plane) {
      std::fill(planes.words(plane) + layout.key_runs(0), planes.words(plane) + layout.words(), 0);
    }
  }

 private:
  // A tile takes about a microsecond, too little to hand to a thread by itself.
  template <class Function>
  static void for_each_tile(int planes, int tiles_per_plane, const Function& function) {
    constexpr int64_t kTilesPerTask = 128;
    const int64_t tiles = int64_t{planes} * tiles_per_plane;
    runtime::parallel_for(ceil_div(tiles, kTilesPerTask), [&](int64_t task, int /*worker*/) {
      const int64_t end = std::min((task + 1) * kTilesPerTask, tiles);
      for (int64_t tile = task * kTilesPerTask; tile < end; ++tile) {
        function(static_cast<int>(tile / tiles_per_plane), static_cast<int>(tile % tiles_per_plane));
      }
    });
  }
};

}  // namespace tilesieve::masks
