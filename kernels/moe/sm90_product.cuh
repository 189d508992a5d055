// The grouped sparse product on Hopper. A persistent block multiplies panels of 256 weight rows by tiles of
// tokens. Two warps fetch; the warpgroups dequantise, multiply and write.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "moe/pipeline.cuh"
#include "moe/sm90_sparse_mma.cuh"

namespace tilesieve::moe {

template <TileShape kShape>
struct Sm90Product {
  static constexpr int kWidth = kShape.width;
  static constexpr int kGrain = width_grain(kWidth);
  static constexpr int kConsumerWarps = kShape.warpgroups() * kWarpgroupWarps;
  // Instructions issued together. Beside two bands of sums there are registers for just one's weights.
  static constexpr int kBatch = kShape.bands == 1 ? kStepBlocks : 1;

  using Finish = Epilogue<kShape>;

  struct Shared {
    Stage<kWidth> stages[kShape.stages];
    typename Finish::Tile tiles[kShape.warpgroups()];
    Pipeline<kShape> pipeline;
  };
  static_assert(sizeof(Shared) == kShape.shared_bytes(), "the host must know the size");

  class Consumer {
   public:
    TS_DEVICE Consumer(const ProductParams& params, Shared& shared, int warp)
        : params_(params), shared_(shared), warp_(warp), place_(first_strip<kShape>(warp)) {}

    TS_DEVICE void run() {
      for (uint32_t index = 0;; ++index) {
        const Work& work = shared_.pipeline.await_work(index);
        const int steps = uniform(work.steps);
        if (steps == 0) return await_departure();
        const Finish finish(params_, work, shared_.pipeline.factors(index), warpgroup());
        typename Finish::Results results;
        if (multiply_at_least<kGrain>(uniform(work.tile.rows), steps, finish, results)) {
          finish.write(results, shared_.tiles[warpgroup()]);
        }
        shared_.pipeline.release_work(index);
      }
    }

   private:
    TS_DEVICE int warpgroup() const { return warp_ / kWarpgroupWarps; }

    // An instruction takes time in proportion to its width, so each width has a loop of its own.
    template <int kTokens>
    TS_DEVICE bool multiply_at_least(int tokens, int steps, const Finish& finish,
                                     typename Finish::Results& results) {
      if constexpr (kTokens < kWidth) {
        if (tokens > kTokens) return multiply_at_least<kTokens + kGrain>(tokens, steps, finish, results);
      }
      BandSums<kTokens> sums[kShape.bands];
      multiply(sums, steps);
      return finish.finish(sums, results, shared_.tiles[warpgroup()]);
    }

    // One batch of blocks is dequantised while the batch before it is multiplied.
    template <int kTokens>
    TS_DEVICE void multiply(BandSums<kTokens> (&sums)[kShape.bands], int steps) {
#pragma unroll
      for (int band = 0; band < kShape.bands; ++band) {
        sums[band] = {};
        pin<kTokens / 2>(sums[band].values);
      }
      __builtin_assume(steps > 0);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++number_) {
        shared_.pipeline.steps.wait(number_, "a step");
        const Stage<kWidth>& stage = shared_.stages[number_ % kShape.stages];
#pragma unroll
        for (int band = 0; band < kShape.bands; ++band) {
          const PackedStrip strip(stage, place_, band);
#pragma unroll
          for (int first = 0; first < kStepBlocks; first += kBatch) {
            start_batch(sums[band], strip, stage.tokens, first);
            cute::warpgroup_wait<1>();
          }
        }
        // With a batch in flight from one step to the next, ptxas would set its registers aside for good.
        cute::warpgroup_wait<0>();
        shared_.pipeline.steps.release(number_);
        __syncwarp();
      }
#pragma unroll
      for (int band = 0; band < kShape.bands; ++band) pin<kTokens / 2>(sums[band].values);
    }

    template <int kTokens>
    TS_DEVICE static void start_batch(BandSums<kTokens>& sums, const PackedStrip& strip,
                                      const TokenGroup* tokens, int first_block) {
      SparseFragment weights[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        weights[i] = strip.fragment(first_block + i);
        pin<4>(weights[i].pairs);
      }
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        start_sparse_product<kTokens>(sums.values, weights[i], tokens, first_block + i);
      cute::warpgroup_commit_batch();
    }

    const ProductParams& params_;
    Shared& shared_;
    const int warp_;
    const LanePlace place_;
    uint32_t number_ = 0;  // of the next step, counted over all works
  };
};

template <TileShape kShape>
__global__ void __launch_bounds__(kShape.threads(), kShape.resident)
    sm90_product(const __grid_constant__ ProductParams params) {
  using Kernel = Sm90Product<kShape>;
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = reinterpret_cast<typename Kernel::Shared&>(memory);

  if (threadIdx.x == 0) shared.pipeline.init(Kernel::kConsumerWarps);
  publish_barriers();

  const int warp = warp_index();
  if (warp >= Kernel::kConsumerWarps) {
    if constexpr (kShape.lends_registers()) cutlass::arch::warpgroup_reg_dealloc<40>();
    shared.pipeline.fetch(warp - Kernel::kConsumerWarps, params, shared.stages);
  } else {
    if constexpr (kShape.lends_registers()) cutlass::arch::warpgroup_reg_alloc<232>();
    typename Kernel::Consumer(params, shared, warp).run();
  }
}

}  // namespace tilesieve::moe
