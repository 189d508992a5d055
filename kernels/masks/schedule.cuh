// A warp for each query tile lists its key tiles. The block that finishes a plan last orders that plan's
// query tiles, which saves a launch; one more block orders the key tiles.
#pragma once

#include "masks/block.cuh"
#include "masks/steps.h"

namespace tilesieve::masks {

// The block takes the key tiles a thread each, and passes over those hidden from all its rows. In a long
// sparse mask that is nearly all of them, and the warps never test them one by one.
TS_DEVICE void list_key_tiles(const Planes& planes, int plane, int plan, int first_query_tile) {
  __shared__ KeyBounds staged[Schedule::kThreads];
  const int query_tile = first_query_tile + warp_index();
  const Range block_rows = planes.rows(plan, first_query_tile, Schedule::kTilesPerBlock);
  const Range warp_rows = planes.rows(plan, query_tile);

  RunsBuilder builder;
  for (int first = 0; first < planes.key_tiles(); first += Schedule::kThreads) {
    const int count = lesser(planes.key_tiles() - first, Schedule::kThreads);
    bool block_sees = false;
    if (threadIdx.x < count) {
      const KeyBounds cores = planes.summaries(plane)[first + threadIdx.x].cores();
      staged[threadIdx.x] = cores;
      block_sees = !cores.hides(block_rows);
    }
    if (!__syncthreads_or(block_sees)) continue;

    for (int base = 0; base < count; base += 32) {
      const int index = base + lane_index();
      const KeyBounds cores = staged[lesser(index, count - 1)];
      const bool visible = index < count && !cores.hides(warp_rows);
      builder.add(first + base, __ballot_sync(kAllLanes, visible));
    }
    __syncthreads();
  }
  if (lane_index() == 0 && !warp_rows.empty()) planes.key_runs(plane, plan)[query_tile] = builder.runs();
}

// A stable counting sort. Each warp owns a stretch of the candidates, and a counter in every class.
template <class Order>
TS_DEVICE void rank_tiles(const Order& order) {
  constexpr int kWarps = Schedule::kThreads / 32;
  constexpr int kCountersPerThread = kWorkClasses * kWarps / Schedule::kThreads;
  static_assert(kCountersPerThread * Schedule::kThreads == kWorkClasses * kWarps);
  __shared__ int counters[kWorkClasses * kWarps];
  int* const own_counters = counters + threadIdx.x * kCountersPerThread;
  const auto counter = [&](int work) -> int& { return counters[work * kWarps + warp_index()]; };

  const int stretch = ceil_div(order.count, Schedule::kThreads) * 32;
  const int begin = warp_index() * stretch;
  const int end = lesser(begin + stretch, order.count);

  // Count.
  for (int i = 0; i < kCountersPerThread; ++i) own_counters[i] = 0;
  __syncthreads();
#pragma unroll 1
  for (int position = begin + lane_index(); position < end; position += 32) {
    atomicAdd(&counter(order.class_of(order.candidate(position))), 1);
  }
  __syncthreads();

  // Turn each count into the rank of its first tile.
  int own_tiles = 0;
  for (int i = 0; i < kCountersPerThread; ++i) own_tiles += own_counters[i];
  int rank = sum_before_thread(own_tiles);
  for (int i = 0; i < kCountersPerThread; ++i) {
    const int tiles = own_counters[i];
    own_counters[i] = rank;
    rank += tiles;
  }
  __syncthreads();

  // Place, 32 candidates at a time.
#pragma unroll 1
  for (int base = begin; base < end; base += 32) {
    const bool present = base + lane_index() < end;
    const int tile = order.candidate(base + lane_index());
    const int work = present ? order.class_of(tile) : -1;
    const uint32_t peers = __match_any_sync(kAllLanes, work);
    const int earlier_peers = __popc(peers & low_bits(lane_index()));
    if (present) order.ranks[counter(work) + earlier_peers] = tile;
    __syncwarp();
    if (present && earlier_peers == 0) counter(work) += __popc(peers);
    __syncwarp();
  }
}

__global__ void __launch_bounds__(Schedule::kThreads) schedule(const Schedule step) {
  take_turn();
  const Planes& planes = step.planes;
  const int plane = blockIdx.x / step.blocks_per_plane();
  const int block = blockIdx.x % step.blocks_per_plane();
  if (block == step.blocks_per_plane() - 1) {
    rank_tiles(planes.key_order(plane));
    return;
  }

  const int plan = block < step.blocks_of(0) ? 0 : 1;
  list_key_tiles(planes, plane, plan, (block - plan * step.blocks_of(0)) * Schedule::kTilesPerBlock);
  if (arrives_last(planes.arrivals(plane, plan), step.blocks_of(plan))) {
    rank_tiles(planes.query_order(plane, plan));
  }
}

}  // namespace tilesieve::masks
