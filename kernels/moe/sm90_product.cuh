// The grouped sparse product on Hopper. A persistent block multiplies panels of 256 weight rows by tiles of
// tokens. One warp fetches weights and another tokens; the warpgroups dequantise, multiply and write.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "common/overlap.cuh"
#include "common/sm90_sync.cuh"
#include "moe/epilogue.cuh"
#include "moe/sm90_sparse_mma.cuh"

namespace tilesieve::moe {

template <TileShape kShape>
struct Sm90Product {
  static constexpr int kWidth = kShape.width;
  static constexpr int kGrain = width_grain(kWidth);
  static constexpr int kConsumerWarps = kShape.warpgroups() * kWarpgroupWarps;
  static constexpr int kThreads = (kConsumerWarps + kWarpgroupWarps) * kWarpSize;

  using Finish = Epilogue<kShape, /*kHasStoreMatrix=*/true>;

  static constexpr int kWorkSlots = 4;

  struct Shared {
    Stage<kWidth> stages[kShape.stages];
    typename Finish::Tile tiles[kShape.warpgroups()];
    Work works[kWorkSlots];
    Factors factors[kWorkSlots];
    Ring<kWorkSlots> work_ring;
    Ring<kShape.stages, kShape.cluster> ring;
  };
  static_assert(sizeof(Shared) == kShape.shared_bytes(), "the host must know the size");

  // Also tells the other warps of each work, and of the end.
  TS_DEVICE static void load_weights(const ProductParams& params, Shared& shared) {
    if (!params.plan_is_ready) await_previous_kernel();
    Share<kWidth> share(params.product, blockIdx.x / kShape.cluster);
    for (uint32_t index = 0, number = 0;; ++index) {
      Work work = share.next();
      work.panel = work.panel * kShape.cluster + blockIdx.x % kShape.cluster;
      Barrier& announced = shared.work_ring.acquire(index, "room for a work");
      shared.works[index % kWorkSlots] = work;
      announced.arrive();
      if (work.steps == 0) return;

      int64_t at = params.weights.index(work.expert, work.panel, work.first_step);
#pragma unroll 1
      for (const uint32_t end = number + work.steps; number != end; ++number, ++at) {
        Barrier& arrived = shared.ring.acquire(number, "room for weights");
        auto& stage = shared.stages[number % kShape.stages];
        arrived.arrive_expecting(sizeof(Codes) + sizeof(Positions) + sizeof(Scales));
        const uint64_t hint = params.evict ? 0x12F0000000000000 : 0x1000000000000000;
        load_bytes(&stage.codes, params.weights.codes + at, sizeof(Codes), arrived, hint);
        load_bytes(&stage.positions, params.weights.positions + at, sizeof(Positions), arrived, hint);
        load_bytes(&stage.scales, params.weights.scales + at, sizeof(Scales), arrived, hint);
      }
    }
  }

  TS_DEVICE static void load_bytes(void* to, const void* from, uint32_t bytes, Barrier& arrived, uint64_t hint) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(
            shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(&arrived)), "l"(hint)
        : "memory");
  }

  TS_DEVICE static void load_tokens(const ProductParams& params, Shared& shared) {
    await_previous_kernel();
    if (!params.admit_late) admit_next_kernel();
    uint32_t number = 0;
    for (uint32_t index = 0;; ++index) {
      shared.work_ring.wait(index, "a work");
      const Work& work = shared.works[index % kWorkSlots];
      if (work.steps == 0) break;
      shared.factors[index % kWorkSlots] = factors_of(params.out, work.expert);

      const uint32_t groups = ceil_div<uint32_t>(work.tile.rows, kGrain) * (kGrain / kGroupRows);
      const TokenGroup* from = params.tokens.group(work.first_step, work.first_row);
#pragma unroll 1
      for (const uint32_t end = number + work.steps; number != end; ++number, from += params.tokens.groups) {
        using namespace cuda::ptx;
        Barrier& arrived = shared.ring.acquire(number, "room for tokens");
        TokenGroup* to = shared.stages[number % kShape.stages].tokens;
        arrived.arrive_expecting(groups * sizeof(TokenGroup));
        if constexpr (kShape.cluster == 1) {
          cp_async_bulk(space_cluster, space_global, to, from, groups * uint32_t{sizeof(TokenGroup)},
                        arrived.address());
        } else {  // each of the pair fetches half, for both
          const uint32_t first = blockIdx.x % 2 * groups / 2;
          cp_async_bulk(space_cluster, space_global, to + first, from + first,
                        groups / 2 * uint32_t{sizeof(TokenGroup)}, arrived.address(), uint16_t{0b11});
        }
      }
    }
    admit_next_kernel();
    shared.ring.outlast_consumers(number);
  }

  class Consumer {
   public:
    TS_DEVICE Consumer(const ProductParams& params, Shared& shared, int warp)
        : params_(params), shared_(shared), warp_(warp), place_(warpgroup() * kShape.bands * kBandStrips + warp % kBandStrips) {}

    TS_DEVICE void run() {
      for (uint32_t index = 0;; ++index) {
        shared_.work_ring.wait(index, "a work");
        const Work& work = shared_.works[index % kWorkSlots];
        const int steps = uniform(work.steps);
        if (steps == 0) return;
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
    TS_DEVICE bool multiply_at_least(int tokens, int steps, const Finish& finish, typename Finish::Results& results) {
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
        const auto& stage = shared_.stages[number_ % kShape.stages];
#pragma unroll
        for (int band = 0; band < kShape.bands; ++band) {
          const PackedStrip strip(stage, place_, band);
#pragma unroll
          for (int first = 0; first < kStepBlocks; first += kShape.batch) {
            start_batch<kTokens>(sums[band].values, strip, stage.tokens, first);
            cute::warpgroup_wait<kShape.pending>();
          }
        }
        // With a batch in flight from one round to the next, ptxas would set its registers aside for good.
        cute::warpgroup_wait<0>();
        shared_.ring.release(number_);
        __syncwarp();
      }
#pragma unroll
      for (int band = 0; band < kShape.bands; ++band) pin<kTokens / 2>(sums[band].values);
    }

    template <int kTokens>
    TS_DEVICE static void start_batch(float* sums, const PackedStrip& strip, const TokenGroup* tokens, int first) {
      SparseFragment fragments[kShape.batch];
#pragma unroll
      for (int i = 0; i < kShape.batch; ++i) {
        fragments[i] = strip.fragment(first + i);
        pin<4>(fragments[i].pairs);
      }
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kShape.batch; ++i) {
        const int block = first + i;
        start_sparse_product<kTokens>(sums, fragments[i], strip.metadata(block), tokens, block);
      }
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
__global__ void __launch_bounds__(kShape.width > 64 ? 384 : kShape.warpgroups() * 128 + 64, kShape.resident)
    sm90_product(const __grid_constant__ ProductParams params) {
  using Kernel = Sm90Product<kShape>;
  constexpr bool kLendsRegisters = kShape.width > 64;
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = reinterpret_cast<typename Kernel::Shared&>(memory);

  if (threadIdx.x == 0) {
    shared.work_ring.init(Kernel::kConsumerWarps);
    shared.ring.init(Kernel::kConsumerWarps, /*producer_arrivals=*/2);
  }
  publish_barriers<kShape.cluster>();

  const int warp = warp_index();
  if (warp >= Kernel::kConsumerWarps) {
    if constexpr (kLendsRegisters) cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == Kernel::kConsumerWarps && elected()) Kernel::load_weights(params, shared);
    if (warp == Kernel::kConsumerWarps + 1 && elected()) Kernel::load_tokens(params, shared);
  } else {
    if constexpr (kLendsRegisters) cutlass::arch::warpgroup_reg_alloc<232>();
    typename Kernel::Consumer(params, shared, warp).run();
  }
}

}  // namespace tilesieve::moe
