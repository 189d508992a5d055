// The grouped sparse product on Hopper. A persistent block multiplies panels of 256 weight rows by tiles of
// tokens. One warp fetches weights and another tokens; the warpgroups dequantise, multiply and write.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "common/overlap.cuh"
#include "common/sm90_sync.cuh"
#include "moe/epilogue.cuh"
#include "moe/prefetch.cuh"
#include "moe/sm90_sparse_mma.cuh"

namespace tilesieve::moe {

template <TileShape kShape>
struct Sm90Product {
  static constexpr int kWidth = kShape.width;
  static constexpr int kGrain = width_grain(kWidth);
  static constexpr int kConsumerWarps = kShape.warpgroups() * kWarpgroupWarps;
  static constexpr int kWorkSlots = 4;
  // Instructions issued together. Beside two bands of sums there are registers for just one's weights.
  static constexpr int kBatch = kShape.bands == 1 ? kStepBlocks : 1;
  // Wide tiles come from experts that have several, each of which needs the same weights.
  static constexpr Reuse kWeightReuse = can_split_steps(kWidth) ? kUsedOnce : kReadAgain;

  using Finish = Epilogue<kShape>;

  struct Shared {
    Stage<kWidth> stages[kShape.stages];
    typename Finish::Tile tiles[kShape.warpgroups()];
    Work works[kWorkSlots];
    Factors factors[kWorkSlots];
    Ring<kWorkSlots> work_ring;
    Ring<kShape.stages> ring;
  };
  static_assert(sizeof(Shared) == kShape.shared_bytes(), "the host must know the size");

  // Also tells the other warps of each work, and of the end.
  TS_DEVICE static void load_weights(const ProductParams& params, Shared& shared) {
    if (!params.plan_is_ready) await_previous_kernel();
    Share<kWidth> share(params.product, blockIdx.x);
    for (uint32_t index = 0, number = 0;; ++index) {
      const Work work = share.next();
      Barrier& announced = shared.work_ring.acquire(index, "room for a work");
      shared.works[index % kWorkSlots] = work;
      announced.arrive();
      if (work.steps == 0) return prefetch_for(params.next);

      int64_t at = params.weights.index(work.expert, work.panel, work.first_step);
#pragma unroll 1
      for (const uint32_t end = number + work.steps; number != end; ++number, ++at) {
        Barrier& arrived = shared.ring.acquire(number, "room for weights");
        auto& stage = shared.stages[number % kShape.stages];
        arrived.arrive_expecting(sizeof(Codes) + sizeof(Positions) + sizeof(Scales));
        load_bytes(stage.codes, params.weights.codes + at, arrived, kWeightReuse);
        load_bytes(stage.positions, params.weights.positions + at, arrived, kWeightReuse);
        load_bytes(stage.scales, params.weights.scales + at, arrived, kWeightReuse);
      }
    }
  }

  TS_DEVICE static void prefetch_for(const NextProduct& next) {
    if constexpr (can_split_steps(kWidth)) {
      if (next.steps == 0) return;
      const Work work = Share<kWidth>(next.product, blockIdx.x).next();
      if (work.steps == 0) return;
      prefetch_steps(next.weights, next.weights.index(work.expert, work.panel, work.first_step),
                     lesser(work.steps, next.steps));
    }
  }

  TS_DEVICE static void load_tokens(const ProductParams& params, Shared& shared) {
    await_previous_kernel();
    uint32_t number = 0;
    for (uint32_t index = 0;; ++index) {
      shared.work_ring.wait(index, "a work");
      const Work& work = shared.works[index % kWorkSlots];
      if (work.steps == 0) break;
      const Factors factors = factors_of(params.out, work.expert);

      const uint32_t groups = ceil_div<uint32_t>(work.tile.rows, kGrain) * (kGrain / kGroupRows);
      const TokenGroup* from = params.tokens.group(work.first_step, work.first_row);
#pragma unroll 1
      for (const uint32_t end = number + work.steps; number != end; ++number, from += params.tokens.groups) {
        using namespace cuda::ptx;
        Barrier& arrived = shared.ring.acquire(number, "room for tokens");
        TokenGroup* to = shared.stages[number % kShape.stages].tokens;
        // The last step's barrier also publishes the factors, which have arrived by then.
        if (number + 1 == end) shared.factors[index % kWorkSlots] = factors;
        arrived.arrive_expecting(groups * sizeof(TokenGroup));
        cp_async_bulk(space_cluster, space_global, to, from, groups * uint32_t{sizeof(TokenGroup)},
                      arrived.address());
      }
    }
    admit_next_kernel();  // any sooner, and its blocks would crowd onto the first SMs to fall idle
  }

  class Consumer {
   public:
    TS_DEVICE Consumer(const ProductParams& params, Shared& shared, int warp)
        : params_(params),
          shared_(shared),
          warp_(warp),
          place_(warpgroup() * kShape.bands * kBandStrips + warp % kBandStrips) {}

    TS_DEVICE void run() {
      for (uint32_t index = 0;; ++index) {
        shared_.work_ring.wait(index, "a work");
        const Work& work = shared_.works[index % kWorkSlots];
        const int steps = uniform(work.steps);
        if (steps == 0) return await_departure();
        const Finish finish(params_, work, shared_.factors[index % kWorkSlots], warpgroup());
        typename Finish::Results results;
        if (multiply_at_least<kGrain>(uniform(work.tile.rows), steps, finish, results)) {
          finish.write(results, shared_.tiles[warpgroup()]);
        }
        shared_.work_ring.release(index);
        __syncwarp();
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
        shared_.ring.wait(number_, "a step");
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
        shared_.ring.release(number_);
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

  if (threadIdx.x == 0) {
    shared.work_ring.init(Kernel::kConsumerWarps);
    shared.ring.init(Kernel::kConsumerWarps, /*producer_arrivals=*/2);
  }
  publish_barriers();

  const int warp = warp_index();
  if (warp >= Kernel::kConsumerWarps) {
    if constexpr (kShape.lends_registers()) cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == Kernel::kConsumerWarps && elected()) Kernel::load_weights(params, shared);
    if (warp == Kernel::kConsumerWarps + 1 && elected()) Kernel::load_tokens(params, shared);
  } else {
    if constexpr (kShape.lends_registers()) cutlass::arch::warpgroup_reg_alloc<232>();
    typename Kernel::Consumer(params, shared, warp).run();
  }
}

}  // namespace tilesieve::moe
