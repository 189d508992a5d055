// The grouped sparse product on any form of mma.sp. It has Hopper's schedule, stages and epilogue, but all
// eight warps both fetch, with cp.async, and multiply.
#pragma once

#include "common/overlap.cuh"
#include "common/sm80_async.cuh"
#include "moe/epilogue.cuh"

namespace tilesieve::moe {

// A `Warp` is made from its first strip, and multiplies one stage at a time.
template <TileShape kShape, class Warp>
class WarpProduct {
 public:
  static constexpr int kWidth = kShape.width;
  static constexpr int kThreads = kShape.threads();

  using Stage = StageOf<kShape>;
  using Group = typename Stage::Group;
  using Finish = Epilogue<kShape>;
  using Sums = BandSums<kWidth>[kShape.bands];

  struct Shared {
    Stage stages[kShape.stages];
    typename Finish::Tile tiles[kShape.warpgroups()];
  };
  static_assert(sizeof(Shared) <= kShape.shared_bytes(), "the host must know the size");

  TS_DEVICE WarpProduct(const ProductParams& params, Shared& shared)
      : params_(params), shared_(shared), to_fetch_(params.product, blockIdx.x) {}

  TS_DEVICE void run() {
    Share<kWidth> share = to_fetch_;
#pragma unroll 1
    for (int stage = 0; stage < kShape.stages - 1; ++stage) fetch_next_step(shared_.stages[stage]);

    const int index = warp_index();
    const int warpgroup = index / kBandStrips;
    const Warp warp(first_strip<kShape>(index));
    uint32_t number = 0;
    for (Work work = share.next(); work.steps > 0; work = share.next()) {
      const Factors factors = factors_of(params_.out, work.expert);
      Sums sums = {};
      for (int step = 0; step < work.steps; ++step, ++number) {
        await_copies_but<kShape.stages - 2>();
        __syncthreads();  // this step has arrived, and the one before it is done with
        fetch_next_step(shared_.stages[(number + kShape.stages - 1) % kShape.stages]);
        multiply_at_least<kGroupRows>(sums, shared_.stages[number % kShape.stages], work.tile.rows, warp);
      }
      const Finish finish(params_, work, factors, warpgroup);
      typename Finish::Results results;
      if (finish.finish(sums, results, shared_.tiles[warpgroup]))
        finish.write(results, shared_.tiles[warpgroup]);
    }
  }

 private:
  // Fetching runs ahead of multiplying, into the next work if need be.
  TS_DEVICE void fetch_next_step(Stage& stage) {
    if (steps_left_ == 0) {
      const Work work = to_fetch_.next();
      steps_left_ = work.steps;
      weights_at_ = params_.weights.index(work.expert, work.panel, work.first_step);
      tokens_ = params_.tokens.group<Group>(work.first_step, work.first_row);
      groups_ = ceil_div(work.tile.rows, kGroupRows);
    }
    if (steps_left_ > 0) {
      copy(stage.codes, params_.weights.codes + weights_at_);
      copy(stage.positions, params_.weights.positions + weights_at_);
      copy(stage.scales, params_.weights.scales + weights_at_);
      copy(stage.tokens, tokens_, groups_ * sizeof(Group));
      --steps_left_;
      ++weights_at_;
      tokens_ += params_.tokens.groups;
    }
    end_copy_group();
  }

  template <class T>
  TS_DEVICE static void copy(T& to, const void* from, uint32_t bytes = sizeof(T)) {
    constexpr uint32_t kPiece = 16;
    __builtin_assume(threadIdx.x < kThreads);
#pragma unroll
    for (uint32_t first = 0; first < sizeof(T); first += kThreads * kPiece) {
      const uint32_t offset = first + threadIdx.x * kPiece;
      if (offset >= bytes) continue;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(&to) + offset),
                   "l"(static_cast<const char*>(from) + offset)
                   : "memory");
    }
  }

  // Each width has straight code of its own.
  template <int kTokens>
  TS_DEVICE static void multiply_at_least(Sums& sums, Stage& stage, int tokens, const Warp& warp) {
    if constexpr (kTokens < kWidth) {
      constexpr int kWider = kTokens + (kTokens < 32 ? 1 : 2) * kGroupRows;
      if (tokens > kTokens) return multiply_at_least<kWider>(sums, stage, tokens, warp);
    }
    warp.template multiply<kTokens>(sums, stage);
  }

  const ProductParams& params_;
  Shared& shared_;

  Share<kWidth> to_fetch_;
  int steps_left_ = 0;
  int64_t weights_at_;
  const Group* tokens_;
  uint32_t groups_;
};

template <TileShape kShape, class Warp>
TS_DEVICE void run_warp_product(const ProductParams& params) {
  using Kernel = WarpProduct<kShape, Warp>;
  extern __shared__ __align__(1024) unsigned char memory[];
  await_previous_kernel();
  admit_next_kernel();
  Kernel(params, reinterpret_cast<typename Kernel::Shared&>(memory)).run();
}

}  // namespace tilesieve::moe
