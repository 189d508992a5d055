// A thread's place in its team, and the sums that a team takes.
#pragma once

#include "common/warp.cuh"
#include "norm/gpu_params.h"
#include "norm/row.h"

namespace tilesieve::norm {

// Stands in for ClusterSums where a team has one block.
struct OneBlock {
  TS_DEVICE void join() {}
  TS_DEVICE float total(float value, uint32_t /*round*/, int /*blocks*/) { return value; }
};

template <TeamShape kShape, class Blocks>
class Team {
 public:
  TS_DEVICE explicit Team(const SweepParams& params) : params_(params) {
    if constexpr (kShape.reach == Reach::kLanes) {
      in_block = kShape.lanes == kWarpSize ? warp_index() : threadIdx.x / kShape.lanes;
    } else {
      in_block = warp_index() / params.team_warps;
      warp_ = warp_index() - in_block * params.team_warps;
    }
    if constexpr (kShape.reach == Reach::kCluster) {
      group = static_cast<int>(blockIdx.x) / params.team_blocks;
      block = blockIdx.x - group * params.team_blocks;
    }
  }

  // All threads call this once, before their first sum.
  TS_DEVICE void assemble() { blocks_.join(); }

  TS_DEVICE int block_row() const { return group * params_.block_teams; }
  TS_DEVICE int first_row() const { return block_row() + in_block; }
  TS_DEVICE bool is_led_here() const { return threadIdx.x % kShape.lanes == 0 && warp_ == 0 && block == 0; }

  // Of those that one block holds at a time.
  TS_DEVICE int block_columns() const {
    return kShape.warp_columns() * (kShape.reach == Reach::kLanes ? 1 : int{params_.team_warps});
  }
  TS_DEVICE int warp_column() const { return warp_ * kShape.warp_columns(); }

  // All threads of the block must call this together. Every one gets its team's totals, bit for bit the same.
  template <int kCount>
  TS_DEVICE Sums<float, kCount> total(Sums<float, kCount> sums) {
#pragma unroll
    for (float& sum : sums.values) sum = lane_sum<kShape.lanes>(sum);
    if constexpr (kShape.reach == Reach::kLanes) {
      __syncwarp();  // else the compiler keeps the row in registers for the next pass, and spills
    } else {
      const float total = blocks_.total(over_warps(sums), round_, params_.team_blocks);
      ++round_;
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] = kCount == 1 ? total : __shfl_sync(kAllLanes, total, i);
    }
    return sums;
  }

  int group = blockIdx.x;  // which block or cluster
  int block = 0;           // within the cluster
  int in_block;

 private:
  // Lane i gets the total of sum i. Rounds alternate between two boards, so one barrier does for each.
  template <int kCount>
  TS_DEVICE float over_warps(const Sums<float, kCount>& sums) const {
    static_assert(kCount <= kMostSums, "a row of the board must hold them");
    constexpr int kSlots = kCount == 1 ? 1 : kCount == 2 ? 2 : kCount <= 4 ? 4 : kMostSums;
    constexpr int kWarpsAtOnce = lesser(kWarpSize / kSlots, kMostBlockWarps);
    auto& board = boards()[round_ % 2];
    const int first_warp = in_block * params_.team_warps;
    if (lane_index() == 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) board[(first_warp + warp_) * kSlots + i] = sums[i];
    }
    __syncthreads();

    float total = 0;
    const int lane = lane_index() % (kWarpsAtOnce * kSlots);
#pragma unroll
    for (int warp = 0; warp < kMostBlockWarps; warp += kWarpsAtOnce) {
      if (warp + lane / kSlots < params_.team_warps) total += board[(first_warp + warp) * kSlots + lane];
    }
#pragma unroll
    for (int distance = kSlots; distance < kWarpsAtOnce * kSlots; distance *= 2)
      total += __shfl_xor_sync(kAllLanes, total, distance);
    return total;
  }

  TS_DEVICE static auto& boards() {
    __shared__ __align__(16) float memory[2][kMostBlockWarps * kMostSums];
    return memory;
  }

  const SweepParams& params_;
  Blocks blocks_;
  int warp_ = 0;
  uint32_t round_ = 0;
};

}  // namespace tilesieve::norm
