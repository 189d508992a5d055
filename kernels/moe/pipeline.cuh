// The two fetching warps of a product on sm_90 or sm_100, and the rings through which they hand on works and
// steps. One warp fetches weights and the other tokens, so weights can flow while the kernel ahead still
// runs.
#pragma once

#include "common/overlap.cuh"
#include "common/sm90_sync.cuh"
#include "moe/epilogue.cuh"
#include "moe/prefetch.cuh"

namespace tilesieve::moe {

// Lives in shared memory. Works and steps are both numbered from 0, over the block's whole life.
template <TileShape kShape>
class Pipeline {
 public:
  using Stage = StageOf<kShape>;

  Ring<kShape.stages> steps;

  TS_DEVICE void init(int consumer_warps) {
    work_ring_.init(consumer_warps);
    constexpr bool kTensorCoresRelease = kShape.multiplier == Multiplier::kSm100;
    steps.init(kTensorCoresRelease ? 0 : consumer_warps, /*producer_arrivals=*/2,
               kTensorCoresRelease ? 1 : 0);
  }

  // Warps beyond the first two have nothing to do.
  TS_DEVICE void fetch(int warp, const ProductParams& params, Stage* stages) {
    if (warp == 0 && elected()) load_weights(params, stages);
    if (warp == 1 && elected()) load_tokens(params, stages);
  }

  // After the last, a work of no steps.
  TS_DEVICE const Work& await_work(uint32_t index) {
    work_ring_.wait(index, "a work");
    return works_[index % kWorkSlots];
  }

  // They arrive with the work's last step.
  TS_DEVICE const Factors& factors(uint32_t index) const { return factors_[index % kWorkSlots]; }

  TS_DEVICE void release_work(uint32_t index) {
    work_ring_.release(index);
    __syncwarp();
  }

 private:
  using Group = typename Stage::Group;

  static constexpr int kWidth = kShape.width;
  static constexpr int kGrain = width_grain(kWidth);
  static constexpr int kWorkSlots = 4;
  // Wide tiles come from experts that have several, each of which needs the same weights.
  static constexpr Reuse kWeightReuse = can_split_steps(kWidth) ? kUsedOnce : kReadAgain;

  // Also tells the other warps of each work, and of the end.
  TS_DEVICE void load_weights(const ProductParams& params, Stage* stages) {
    if (!params.plan_is_ready) await_previous_kernel();
    Share<kWidth> share(params.product, blockIdx.x);
    for (uint32_t index = 0, number = 0;; ++index) {
      const Work work = share.next();
      Barrier& announced = work_ring_.acquire(index, "room for a work");
      works_[index % kWorkSlots] = work;
      announced.arrive();
      if (work.steps == 0) return prefetch_for(params.next);

      int64_t at = params.weights.index(work.expert, work.panel, work.first_step);
#pragma unroll 1
      for (const uint32_t end = number + work.steps; number != end; ++number, ++at) {
        Barrier& arrived = steps.acquire(number, "room for weights");
        Stage& stage = stages[number % kShape.stages];
        arrived.arrive_expecting(kStepWeightBytes);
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

  TS_DEVICE void load_tokens(const ProductParams& params, Stage* stages) {
    await_previous_kernel();
    uint32_t number = 0;
    for (uint32_t index = 0;; ++index) {
      const Work& work = await_work(index);
      if (work.steps == 0) break;
      const Factors factors = factors_of(params.out, work.expert);

      const uint32_t groups = ceil_div<uint32_t>(work.tile.rows, kGrain) * (kGrain / kGroupRows);
      const Group* from = params.tokens.group<Group>(work.first_step, work.first_row);
#pragma unroll 1
      for (const uint32_t end = number + work.steps; number != end; ++number, from += params.tokens.groups) {
        using namespace cuda::ptx;
        Barrier& arrived = steps.acquire(number, "room for tokens");
        Group* to = stages[number % kShape.stages].tokens;
        // The last step's barrier also publishes the factors, which have arrived by then.
        if (number + 1 == end) factors_[index % kWorkSlots] = factors;
        arrived.arrive_expecting(groups * sizeof(Group));
        cp_async_bulk(space_cluster, space_global, to, from, groups * uint32_t{sizeof(Group)},
                      arrived.address());
      }
    }
    admit_next_kernel();  // any sooner, and its blocks would crowd onto the first SMs to fall idle
  }

  Work works_[kWorkSlots];
  Factors factors_[kWorkSlots];
  Ring<kWorkSlots> work_ring_;
};

}  // namespace tilesieve::moe
