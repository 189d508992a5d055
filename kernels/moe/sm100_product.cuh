// The grouped sparse product on sm_100. It has Hopper's schedule, fetching warps and epilogue. One more warp
// issues the products, and goes on to the next item as soon as the warpgroups have taken the sums.
#pragma once

#include <cute/arch/tmem_allocator_sm100.hpp>

#include "moe/pipeline.cuh"
#include "moe/sm100_sparse_mma.cuh"

namespace tilesieve::moe {

template <TileShape kShape>
struct Sm100Product {
  static constexpr int kWidth = kShape.width;
  static constexpr int kFinishingWarps = kPanelHalves * kWarpgroupWarps;
  static constexpr int kIssuingWarp = kFinishingWarps + 2;

  using Operands = Sm100Operands<kWidth>;
  using Finish = Epilogue<kShape>;
  static_assert(kShape.bands == kHalfBands && kShape.stages <= Operands::kMostStages);
  static_assert(kShape.resident == 1, "a block takes all of tensor memory");

  struct Shared {
    NativeStage<kWidth> stages[kShape.stages];
    typename Finish::Tile tiles[kPanelHalves];
    Pipeline<kShape> pipeline;
    Ring<1> sums;  // one load for each work
    uint32_t tensor_base;
  };
  static_assert(sizeof(Shared) == kShape.shared_bytes(), "the host must know the size");

  // Releases no work: the warpgroups do, and cannot before this warp is through with it.
  TS_DEVICE static void issue_products(Shared& shared) {
    auto& pipeline = shared.pipeline;
    const uint32_t tensor_base = uniform(shared.tensor_base);
    for (uint32_t index = 0, number = 0;; ++index) {
      const Work& work = pipeline.await_work(index);
      const int steps = uniform(work.steps);
      Barrier& summed = shared.sums.acquire(index, "room for sums");
      fence_after_waiting();
      if (steps == 0) return cute::TMEM::Allocator1Sm().free(tensor_base, kTensorColumns);

      const uint32_t instruction =
          describe_instruction(ceil_div<uint32_t>(uniform(work.tile.rows), kGroupRows) * kGroupRows);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++number) {
        pipeline.steps.wait(number, "a step");
        fence_after_waiting();
        const uint32_t stage = number % kShape.stages;
        start_step(Operands(shared_address(&shared.stages[stage]), tensor_base, stage), instruction,
                   step > 0);
        arrive_when_done(pipeline.steps.releases(number));
      }
      arrive_when_done(summed);
      if (elected()) summed.arrive();  // passes on the factors, which came with the last step
    }
  }

  class Finisher {
   public:
    TS_DEVICE Finisher(const ProductParams& params, Shared& shared, int warp)
        : params_(params), shared_(shared), warp_(warp) {}

    TS_DEVICE void run() {
      for (uint32_t index = 0;; ++index) {
        const Work& work = shared_.pipeline.await_work(index);
        if (uniform(work.steps) == 0) return await_departure();
        shared_.sums.wait(index, "sums");
        fence_after_waiting();
        const Finish finish(params_, work, shared_.pipeline.factors(index), half());
        typename Finish::Results results;
        if (take_at_least<kTokensLoaded>(uniform(work.tile.rows), index, finish, results))
          finish.write(results, shared_.tiles[half()]);
        shared_.pipeline.release_work(index);
      }
    }

   private:
    TS_DEVICE int half() const { return warp_ / kWarpgroupWarps; }

    template <int kTokens>
    TS_DEVICE bool take_at_least(int tokens, uint32_t index, const Finish& finish,
                                 typename Finish::Results& results) {
      if constexpr (kTokens < kWidth) {
        if (tokens > kTokens) return take_at_least<kTokens + kTokensLoaded>(tokens, index, finish, results);
      }
      BandSums<kTokens> sums[kHalfBands];
      load_sums<kWidth>(sums, uniform(shared_.tensor_base), first_strip<kShape>(warp_));
      fence_before_arriving();
      shared_.sums.release(index);
      __syncwarp();
      return finish.finish(sums, results, shared_.tiles[half()]);
    }

    const ProductParams& params_;
    Shared& shared_;
    const int warp_;
  };
};

template <TileShape kShape>
__global__ void __launch_bounds__(kShape.threads(), kShape.resident)
    sm100_product(const __grid_constant__ ProductParams params) {
  using Kernel = Sm100Product<kShape>;
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = reinterpret_cast<typename Kernel::Shared&>(memory);

  const int warp = warp_index();
  if (threadIdx.x == 0) {
    shared.pipeline.init(Kernel::kFinishingWarps);
    shared.sums.init(Kernel::kFinishingWarps, /*producer_arrivals=*/2);
  }
  if (warp == Kernel::kIssuingWarp) {
    cute::TMEM::Allocator1Sm allocator;
    allocator.allocate(kTensorColumns, &shared.tensor_base);
    allocator.release_allocation_lock();
  }
  fence_before_arriving();
  publish_barriers();
  fence_after_waiting();

  if (warp < Kernel::kFinishingWarps) {
    typename Kernel::Finisher(params, shared, warp).run();
  } else if (warp == Kernel::kIssuingWarp) {
    Kernel::issue_products(shared);
  } else {
    shared.pipeline.fetch(warp - Kernel::kFinishingWarps, params, shared.stages);
  }
}

}  // namespace tilesieve::moe
