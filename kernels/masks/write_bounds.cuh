// A block for each key tile, and a thread for each key.
#pragma once

#include "masks/block.cuh"
#include "masks/steps.h"

namespace tilesieve::masks {

// IntervalSummary::merged over the lanes of a warp.
TS_DEVICE IntervalSummary summarize_warp(Range interval) {
  const IntervalSummary own = IntervalSummary::of(interval);
  return {{__reduce_max_sync(kAllLanes, own.core.begin), __reduce_min_sync(kAllLanes, own.core.end)},
          {__reduce_min_sync(kAllLanes, own.hull.begin), __reduce_max_sync(kAllLanes, own.hull.end)}};
}

template <class Rule>
__global__ void __launch_bounds__(WriteBounds<Rule>::kThreads) write_bounds(const WriteBounds<Rule> step) {
  constexpr int kThreads = WriteBounds<Rule>::kThreads;
  __shared__ KeyTileSummary warp_summaries[kThreads / 32];
  take_turn();
  const Planes& planes = step.planes;
  const int plane = blockIdx.x / step.blocks_per_plane();
  const int tile = blockIdx.x % step.blocks_per_plane();
  const int token = tile * kThreads + threadIdx.x;

  const PlaneLayout layout = planes.layout();
  const int threads_per_plane = step.blocks_per_plane() * kThreads;
#pragma unroll 1
  for (int64_t word = layout.key_runs(0) + token; word < layout.words(); word += threads_per_plane) {
    planes.words(plane)[word] = 0;
  }
  if (planes.key_length == 0) return;

  const KeyBounds bounds = step.bounds(plane, token);
  planes.bounds(plane)[token] = bounds;

  KeyTileSummary summary = {summarize_warp(bounds.upper), summarize_warp(bounds.lower)};
  if (lane_index() == 0) warp_summaries[warp_index()] = summary;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (const KeyTileSummary& other : warp_summaries) summary = summary.merged(other);
  planes.summaries(plane)[tile] = summary;
}

}  // namespace tilesieve::masks
