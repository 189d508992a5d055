// Adds up the sums of blocks that split an item along its steps. Each leaves its own in memory. The last to
// do so adds them all, always in the same order, and goes on. So no block waits for another, and the result
// does not depend on which came last.
#pragma once

#include "common/named_barrier.cuh"
#include "common/warp.cuh"
#include "moe/params.h"

namespace tilesieve::moe {

// One lane's share of a band. Of each group of tokens it has two neighbours, for both sides of its twin.
template <int kWidth>
struct BandSums {
  float values[kWidth / 2];

  TS_DEVICE float& operator()(int group, int side, int token) { return values[4 * group + 2 * side + token]; }
};

TS_DEVICE NamedBarrier<kBandThreads> band_barrier(int warpgroup) { return {1 + warpgroup}; }

// The last arrival wraps the counter round to zero.
TS_DEVICE bool arrives_last(int* arrivals, int parts) {
  int before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(arrivals), "r"(parts - 1)
               : "memory");
  return before == parts - 1;
}

// Returns whether this warpgroup now has the whole sums.
template <TileShape kShape, int kTokens>
TS_DEVICE bool join(BandSums<kTokens> (&sums)[kShape.bands], const Work& work, const Joins& joins,
                    int warpgroup) {
  constexpr int kGroups = kTokens / kGroupRows;
  constexpr int kSlotVectors = kShape.bands * kShape.width / kGroupRows * kBandThreads;
  constexpr int kVectors = kShape.bands * kGroups;
  const uint32_t thread = threadIdx.x % kBandThreads;
  const int own_rows = work.tile.rows - 2 * static_cast<int>(thread % 4);
  const auto is_live = [&](int vector) { return vector % kGroups * kGroupRows < own_rows; };
  const auto vector_of = [&](int vector) -> float4& {
    return reinterpret_cast<float4&>(sums[vector / kGroups](vector % kGroups, 0, 0));
  };
  const int first_block = blockIdx.x - work.part;
  const auto slot = [&](int block) {
    const int index = block * kShape.warpgroups() + warpgroup;
    return reinterpret_cast<float4*>(joins.partial_sums) + (index * kSlotVectors + thread);
  };

#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (is_live(v)) __stcg(slot(blockIdx.x) + v * kBandThreads, vector_of(v));
    vector_of(v) = {};
  }
  const auto barrier = band_barrier(warpgroup);
  barrier.sync();
  int* arrivals = joins.arrivals + first_block * kPanelBands + warpgroup;
  // The vote tells the compiler that a warp stays together.
  if (!__any_sync(kAllLanes, barrier.any(thread == 0 && arrives_last(arrivals, work.parts)))) return false;

  constexpr int kBlocksAtOnce = greater(8 / kVectors, 1);  // their loads are in flight together
  const int end = first_block + work.parts;
#pragma unroll 1
  for (int first = first_block; first < end; first += kBlocksAtOnce) {
    float4 parts[kBlocksAtOnce][kVectors] = {};
#pragma unroll
    for (int i = 0; i < kBlocksAtOnce * kVectors; ++i) {
      const int block = first + i / kVectors;
      const int v = i % kVectors;
      if (block < end && is_live(v)) parts[i / kVectors][v] = __ldcg(slot(block) + v * kBandThreads);
    }
#pragma unroll
    for (int i = 0; i < kBlocksAtOnce * kVectors; ++i) {
      const auto [x, y, z, w] = parts[i / kVectors][i % kVectors];
      float4& sum = vector_of(i % kVectors);
      sum = {sum.x + x, sum.y + y, sum.z + z, sum.w + w};
    }
  }
  return true;
}

}  // namespace tilesieve::moe
