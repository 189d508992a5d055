// A stable counting sort of routes by expert, in which no block waits for another.
#pragma once

#include "common/warp.cuh"
#include "moe/params.h"

namespace tilesieve::moe {

// The whole block calls every method. Takes two ints of dynamic shared memory for each expert.
class Router {
 public:
  TS_DEVICE explicit Router(int experts) : experts_(experts) {
    extern __shared__ int counters[];
    totals_ = counters;
    cursors_ = counters + experts;
    for (int i = threadIdx.x; i < 2 * experts; i += kPassThreads) counters[i] = 0;
    __syncthreads();
  }

  TS_DEVICE int& total(int expert) const { return totals_[expert]; }

  // Counts the routes in [begin, end), and starts each expert's cursor at its count before route `own`.
  TS_DEVICE void count(const Ranking& ranking, int begin, int end, int own) const {
    tally<4>(begin, end, own, [&](int route) { return Count{expert_of(ranking, route), 1}; });
  }

  // The same over all routes, for the block that ranks a chunk.
  TS_DEVICE void count_all(const Ranking& ranking, int chunk) const {
    if (ranking.histograms == nullptr) {
      return count(ranking, 0, ranking.routes.count(), chunk * ranking.chunk_routes);
    }
    tally<16>(0, ranking.chunks * experts_, chunk * experts_,
              [&](int i) { return Count{i % experts_, ranking.histograms[i]}; });
  }

  // Gives each expert its rows, and moves its cursor there. Block 0 also prepares for the products.
  TS_DEVICE void lay_out(const TileList& list, const Joins& joins) const {
    const int each = ceil_div(experts_, kPassThreads);
    const int begin = threadIdx.x * each;
    const int end = lesser(begin + each, experts_);
    const auto extent = [&](int expert) {
      return Extent{ceil_div(totals_[expert], kGroupRows) * kGroupRows,
                    ceil_div(totals_[expert], list.width)};
    };

    Extent own = {};
#pragma unroll 1
    for (int expert = begin; expert < end; ++expert) own += extent(expert);
    Extent at = sum_over_earlier_threads(own);
#pragma unroll 1
    for (int expert = begin; expert < end; ++expert) {
      const ExpertRows entry = {expert, at.rows, totals_[expert], at.tiles};
      cursors_[expert] += at.rows;
      at += extent(expert);
      if (blockIdx.x != 0) continue;
#pragma unroll 1
      for (int tile = entry.first_tile; tile < at.tiles; ++tile) list.tiles[tile] = entry;
    }
    if (blockIdx.x == 0) {
      if (threadIdx.x == kPassThreads - 1) *list.count = at.tiles;
#pragma unroll 1
      for (int i = threadIdx.x; i < joins.blocks * kPanelBands; i += kPassThreads) joins.arrivals[i] = 0;
    }
    __syncthreads();
  }

  // The row of one route in each lane, if these are all the chunk's. Any warp may ask.
  TS_DEVICE int row_in_warp(int expert) const {
    const int earlier = __popc(__match_any_sync(kAllLanes, expert) & low_bits(lane_index()));
    return expert < 0 ? kNoRow : cursors_[expert] + earlier;
  }

  // Calls place(route, expert, cursor) for the chunk's routes; the expert is -1 if it is none of ours.
  template <class Place>
  TS_DEVICE void rank(const Ranking& ranking, int chunk, Place place) const {
    const int begin = chunk * ranking.chunk_routes;
    const int end = lesser(begin + ranking.chunk_routes, ranking.routes.count());
    for (int first = begin; first < end; first += kPassThreads) {
      const int route = first + threadIdx.x;
      const int expert = route < end ? expert_of(ranking, route) : -1;
      const uint32_t peers = __match_any_sync(kAllLanes, expert);
      const int earlier = __popc(peers & low_bits(lane_index()));
      int cursor = 0;
      // Warps take turns, which keeps the sort stable.
      for (int turn = 0; turn * kWarpSize < lesser(end - first, kPassThreads); ++turn) {
        if (threadIdx.x / kWarpSize == turn && expert >= 0 && earlier == 0) {
          cursor = cursors_[expert];
          cursors_[expert] = cursor + __popc(peers);
        }
        __syncthreads();
      }
      cursor = __shfl_sync(kAllLanes, cursor, __ffs(peers) - 1) + earlier;
      if (route < end) place(route, expert, cursor);
    }
  }

 private:
  struct Count {
    int expert;
    int routes;
  };

  struct Extent {
    int rows;
    int tiles;

    TS_DEVICE void operator+=(Extent other) { *this = {rows + other.rows, tiles + other.tiles}; }
  };

  TS_DEVICE static int expert_of(const Ranking& ranking, int route) {
    return ranking.routes.expert(route / ranking.top_k, route % ranking.top_k);
  }

  // Each thread has kBatch loads in flight.
  template <int kBatch, class Load>
  TS_DEVICE void tally(int begin, int end, int first_own, Load load) const {
    for (int first = begin + threadIdx.x; first < end; first += kBatch * kPassThreads) {
      Count counts[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) counts[i] = load(lesser(first + i * kPassThreads, end - 1));
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const auto [expert, routes] = counts[i];
        const int at = first + i * kPassThreads;
        if (at < end && expert >= 0) atomicAdd(&totals_[expert], routes);
        if (at < lesser(first_own, end) && expert >= 0) atomicAdd(&cursors_[expert], routes);
      }
    }
    __syncthreads();
  }

  TS_DEVICE static Extent sum_over_earlier_threads(Extent own) {
    __shared__ Extent warp_sums[kPassThreads / kWarpSize];
    Extent sum = own;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const Extent below = {__shfl_up_sync(kAllLanes, sum.rows, distance),
                            __shfl_up_sync(kAllLanes, sum.tiles, distance)};
      if (lane_index() >= distance) sum += below;
    }
    if (lane_index() == kWarpSize - 1) warp_sums[threadIdx.x / kWarpSize] = sum;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < kPassThreads / kWarpSize; ++warp) {
      if (warp < threadIdx.x / kWarpSize) sum += warp_sums[warp];
    }
    return {sum.rows - own.rows, sum.tiles - own.tiles};
  }

  int experts_;
  int* totals_;
  int* cursors_;
};

}  // namespace tilesieve::moe
