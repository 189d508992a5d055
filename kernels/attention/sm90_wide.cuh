// Attention on Hopper for heads of 512 and 576, whose sums for 64 rows fill the registers of two warpgroups.
// A third works out the weights and hands them over. docs/attention-kernels.md explains the schedule.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "attention/sm90_feed.cuh"
#include "attention/sm90_results.cuh"
#include "attention/sm90_softmax_gradient.cuh"
#include "common/sm90_mma.cuh"

namespace tilesieve {

// The job is kForward, kDq, kDk or kDv.
template <class Config>
struct Sm90Wide {
  using Element = typename Config::Element;
  using Mask = typename Config::Mask;
  using Own = SideOf<Config>;

  static constexpr bool kForward = Config::kJob == Job::kForward;
  static constexpr bool kOwnsQueries = own_side(Config::kJob) == Side::kQueries;
  static constexpr bool kSumsHeads = Config::kJob == Job::kDq || Config::kJob == Job::kDk;  // weighted by dS
  using Params = WideParams<cuda::std::conditional_t<kForward, ForwardParams<typename Mask::Params>,
                                                     GradientParams<typename Mask::Params>>>;

  static constexpr int kBlocks = Config::kBlocks;
  static constexpr int kOthers = Own::kOtherRows;
  static constexpr int kSummedSize = kSumsHeads ? Config::kHeadSize : Config::kValueSize;
  static constexpr int kAdderWarps = 2 * kWarpgroupWarps;
  static constexpr int kThreads = 4 * kWarpgroupSize;
  static constexpr int kProducerRegisters = kSummedSize > 512 ? 32 : 40;
  static constexpr int kAdderRegisters = kSummedSize > 512 ? 176 : 160;
  static constexpr int kScorerRegisters = 512 - kProducerRegisters - 2 * kAdderRegisters;

  // No whole tile of the others fits. The scorer gets them in slabs of channels, and the adders in bands of
  // rows.
  using OwnTiles = OwnRows<kWarpgroupRows, Config::kHeadSize, kSumsHeads ? Config::kValueSize : 0>;
  using Slab = SharedTile<kOthers, kSlabColumns>;
  using Band = SharedTile<kSm90WideRows, kSummedSize>;
  static constexpr int kBands = kOthers / kSm90WideRows;
  static constexpr int kRoom = kSm90SharedBytes - sizeof(OwnTiles) - (19 << 10);
  static constexpr int kBandStages = kRoom / 2 / sizeof(Band);
  static constexpr int kSlabStages = (kRoom - kBandStages * sizeof(Band)) / sizeof(Slab);

  // What the scorer tells the adders of one visit. Their threads have the same rows.
  struct Handover {
    uint4 weights[kOthers / 16][kWarpgroupSize];  // the blocks of each thread's Fragment
    uint32_t item;                                // its number
    Visit visit;
    uint32_t unseen[kOthers / kWarpSize];  // keys
    float2 decay[kWarpgroupRows / 2];      // of the sums so far
    float2 output_scale[kWarpgroupRows / 2];
  };

  struct Shared {
    OwnTiles own[1];
    Slab slabs[kSlabStages];
    Band bands[kBandStages];
    Handover handover;
    typename Own::Notes notes;
    Visit visit;  // arrives with the notes
    ItemQueue<Own, 1> items;
    Ring<1> note_ring;
    Ring<kSlabStages, kBlocks> slab_ring;
    Ring<kBandStages, kBlocks> band_ring;
    Ring<1> handover_ring;
    Dispatcher<Own, kBlocks> scheduler;
  };
  static_assert(sizeof(Shared) <= kSm90SharedBytes, "the tiles do not fit in shared memory");

  TS_DEVICE static TileOrigin other_origin(const Params& params, const WorkItem& item, Visit visit,
                                           int head) {
    return Own::other_origin(Mask(params.mask, item.batch, item.head), item, visit, head);
  }

  TS_DEVICE static void feed_scorer(const Params& params, Shared& shared) {
    uint32_t items = 0;
    uint32_t step = 0;
    uint32_t loads = 0;
    shared.scheduler.template follow<true>(
        Own::heads_per_item(params), [&](const WorkItem& item, Visit visit, int head) {
          // The blocks take turns to fetch a slab for both.
          const auto load_slabs = [&](const auto& map, int size) {
            const auto load = slab_multicaster(map, other_origin(params, item, visit, head));
#pragma unroll 1
            for (int column = 0; column < size; column += kSlabColumns, ++loads) {
              Barrier& arrived = shared.slab_ring.acquire(loads, "a free stage for a slab");
              if (!elected()) continue;
              arrived.arrive_expecting(sizeof(Slab));
              if (loads % kBlocks == blockIdx.x % kBlocks)
                load(&shared.slabs[loads % kSlabStages], column, arrived);
            }
          };

          if (visit.first()) {
            shared.items.prefetch(params, item, shared.own[0]);
            shared.items.send(items++, params, item, shared.own);
          }
          load_slabs(Own::other_heads(params), Config::kHeadSize);
          Barrier& arrived = shared.note_ring.acquire(step++, "room for the notes");
          if (elected()) {
            shared.visit = visit;
            arrived.arrive_expecting(Own::note_bytes(visit));
            Own::load_notes(shared.notes, params, item, visit, head, arrived);
          }
          if constexpr (kSumsHeads) load_slabs(Own::other_values(params), Config::kValueSize);
        });
    shared.items.send_end(items);
    shared.slab_ring.outlast_consumers(loads);
  }

  TS_DEVICE static void feed_adders(const Params& params, Shared& shared) {
    uint32_t loads = 0;
    shared.scheduler.template follow<false>(
        Own::heads_per_item(params), [&](const WorkItem& item, Visit visit, int head) {
          TileOrigin origin = other_origin(params, item, visit, head);
#pragma unroll 1
          for (int band = 0; band < kBands; ++band, ++loads, origin.token += kSm90WideRows) {
            Barrier& arrived = shared.band_ring.acquire(loads, "a free stage for a band");
            if (!elected()) continue;
            arrived.arrive_expecting(sizeof(Band));
            load_shared_tile<kBlocks>(shared.bands[loads % kBandStages], params.summed, origin, arrived);
          }
        });
    shared.band_ring.outlast_consumers(loads);
  }

  class Scorer {
   public:
    TS_DEVICE Scorer(const Params& params, Shared& shared, int warp)
        : params_(params), shared_(shared), warp_(warp) {}

    TS_DEVICE void run() {
      for (; shared_.items.receive(item_); ++item_) {
        if constexpr (!kForward) rows_.start(params_, item(), first_row());
        do {
          score_visit();
          ++step_;
        } while (!visit_.last());
      }
      hand_over([&](Handover& handover) {
        if (is_first_thread()) handover.item = item_;
      });
    }

   private:
    TS_DEVICE int first_row() const { return Own::first_block_row() + warp_ * kWarpRows; }
    TS_DEVICE const WorkItem& item() const { return shared_.items[item_]; }
    TS_DEVICE bool is_first_thread() const { return warp_ == 0 && lane_index() == 0; }

    template <class Tile>
    TS_DEVICE void multiply(Accumulator<kOthers>& products, const Tile& own) {
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab, ++loads_) {
        shared_.slab_ring.wait(loads_, "a slab");
        start_product<Element>(products, rows_of(own).from_block(slab * kSlabColumns / 16),
                               rows_of(shared_.slabs[loads_ % kSlabStages]), slab > 0);
        if constexpr (kSlabStages < 4) {  // too few to hold one while the next is awaited
          finish_products<0>(products);
          shared_.slab_ring.release(loads_);
        } else if (slab > 0) {
          finish_products<1>();
          shared_.slab_ring.release(loads_ - 1);
        }
      }
      if constexpr (kSlabStages >= 4) {
        finish_products<0>(products);
        shared_.slab_ring.release(loads_ - 1);
      }
    }

    TS_DEVICE void score_visit() {
      Accumulator<kOthers> scores;
      multiply(scores, shared_.own[0].heads);
      shared_.note_ring.wait(step_, "the notes");
      visit_ = shared_.visit.from_lane(0);
      if (!kSumsHeads && visit_.last()) shared_.items.release_rows(item_);
      if constexpr (kForward)
        scores.for_each(
            [&](float& score, int, int) { score = shaped<Config::kScoreForm>(score, params_.scores); });
      if (visit_.partial()) {
        rows_.find_hidden(params_, item(), first_row(), visit_, shared_.notes);
        rows_.hidden.fill(scores, -kInfinity);
      }

      Fragment<Element, kOthers> weights;
      float decay[2] = {1, 1};
      float output_scale[2] = {};
      if constexpr (kForward) {
        if constexpr (Config::kMaxima) record_maxima<Mask>(scores, params_, item(), first_row(), visit_);
        softmax_.rebase(scores, params_.scores.outer, decay);
        softmax_.weigh<0, kIntMax>(scores, params_.scores.outer);
        weights.pack(scores);
        if (visit_.last()) close_rows<Mask>(softmax_, params_, item(), first_row(), output_scale);
      } else {
        recompute_weights<Config::kScoreForm>(weights, scores, params_.scores, rows_, shared_.notes);
        if constexpr (kSumsHeads) differentiate(weights, scores);
      }
      shared_.note_ring.release(step_);

      hand_over([&](Handover& handover) {
#pragma unroll
        for (int i = 0; i < weights.kBlocks; ++i) {
          const auto& [a, b, c, d] = weights.blocks[i];
          handover.weights[i][threadIdx.x % kWarpgroupSize] = {a, b, c, d};
        }
        if (is_first_thread()) {
          handover.item = item_;
          handover.visit = visit_;
        }
        if (kForward && lane_index() % 4 == 0) {
          handover.decay[row_pair(warp_)] = {decay[0], decay[1]};
          if (visit_.last()) handover.output_scale[row_pair(warp_)] = {output_scale[0], output_scale[1]};
        }
        if constexpr (kOwnsQueries) {
          if (visit_.partial()) note_unseen_keys(handover);
        }
      });
    }

    // Turns `weights` into dS.
    TS_DEVICE void differentiate(Fragment<Element, kOthers>& weights, Accumulator<kOthers>& scores) {
      Fragment<Element, kOthers> factors;
      factors.pack(scores);
      pin(factors);
      multiply(scores, shared_.own[0].values);
      if (visit_.last()) shared_.items.release_rows(item_);
      if (visit_.partial() && rows_.meets_unseen_key()) rows_.hidden.fill(scores, 0);
      differentiate_weights(weights, scores, factors, rows_, shared_.notes);
    }

    // Each warp reports on 32 keys.
    TS_DEVICE void note_unseen_keys(Handover& handover) const {
      const uint32_t own = (rows_.hidden.unseen >> warp_ & 1) << Own::Hidden::slot(0);
      const uint32_t all = __reduce_or_sync(kAllLanes, own);
      if (lane_index() == 0) handover.unseen[warp_] = all;
    }

    TS_DEVICE void hand_over(auto write) {
      Barrier& written = shared_.handover_ring.acquire(step_, "the adders to finish a visit");
      write(shared_.handover);
      written.arrive_as_warp();
    }

    const Params& params_;
    Shared& shared_;
    const int warp_;

    uint32_t item_ = 0;
    uint32_t step_ = 0;
    uint32_t loads_ = 0;
    Visit visit_;
    typename Own::Rows rows_;
    OnlineSoftmax softmax_;
  };

  // A warpgroup that sums half of the channels: two runs of 128, and for a head of 576 one of 32. A kernel
  // of 512 threads may not have a product of 256.
  class Adder {
   public:
    TS_DEVICE Adder(const Params& params, Shared& shared, int warp)
        : params_(params), shared_(shared), warp_(warp) {}

    TS_DEVICE void run() {
      for (uint32_t step = 0;; ++step) {
        shared_.handover_ring.wait(step, "the weights");
        if (uniform(item().tile) < 0) return;
        const Visit visit = shared_.handover.visit.from_lane(0);
        if constexpr (kForward) {
          const float2 decay = shared_.handover.decay[row_pair(warp_)];
          if (!visit.first() && __any_sync(kAllLanes, decay.x != 1 || decay.y != 1)) scale(decay);
        }
        add_bands(visit, step * kBands);
        if (visit.last()) store();
        shared_.handover_ring.release(step);
      }
    }

   private:
    TS_DEVICE const WorkItem& item() const { return shared_.items[shared_.handover.item]; }
    TS_DEVICE int first_row() const { return warp_ % kWarpgroupWarps * kWarpRows; }

    // Calls use(sums, first_channel).
    TS_DEVICE void for_each_run(auto use) {
      const int half = warp_ / kWarpgroupWarps;
      use(sums_[0], 256 * half);
      use(sums_[1], 256 * half + 128);
      if constexpr (kSummedSize > 512) use(tail_, 512 + 32 * half);
    }

    TS_DEVICE void scale(float2 factors) {
      for_each_run([&](auto& sums, int) { sums.scale_rows({factors.x, factors.y}); });
    }

    TS_DEVICE void add_bands(Visit visit, uint32_t load) {
#pragma unroll 1
      for (int band = 0; band < kBands; ++band, ++load) {
        Band& rows = shared_.bands[load % kBandStages];
        Fragment<Element, kSm90WideRows> weights;
#pragma unroll
        for (int i = 0; i < weights.kBlocks; ++i) {
          const uint4 block =
              shared_.handover.weights[band * weights.kBlocks + i][threadIdx.x % kWarpgroupSize];
          memcpy(weights.blocks[i], &block, sizeof(block));
        }
        shared_.band_ring.wait(load, "a band");
        if (kOwnsQueries && visit.partial()) clear_unseen_keys(rows, band * kSm90WideRows);
        for_each_run([&](auto& sums, int channel) {
          start_product<Element>(sums, weights, columns_of(rows, channel), band > 0 || !visit.first());
        });
        for_each_run([](auto& sums, int) { finish_products<0>(sums); });
        shared_.band_ring.release(load);
      }
    }

    // A weight of zero does not silence a NaN.
    TS_DEVICE void clear_unseen_keys(Band& rows, int first) const {
      const uint32_t keys =
          uniform(shared_.handover.unseen[first / kWarpSize]) >> first % kWarpSize & low_bits(kSm90WideRows);
      if (keys == 0) return;
      if (warp_ == 0 && (keys >> lane_index() & 1) != 0) rows.zero_row(lane_index());
      fence_for_async_readers();
      NamedBarrier<kAdderWarps * kWarpSize>{1}.sync();
    }

    TS_DEVICE void store() {
      const WarpResults<Own> results(params_, item(), Own::first_block_row() + first_row());
      if constexpr (kForward) {
        scale(shared_.handover.output_scale[row_pair(warp_)]);
        for_each_run(
            [&](auto& sums, int channel) { results.template store<Element>(sums, params_.out, channel); });
      } else {
        if constexpr (kSumsHeads) scale({params_.scale, params_.scale});
        for_each_run([&](auto& sums, int channel) {
          results.template store_gradient<Element>(sums, kSumsHeads ? params_.d_heads : params_.d_values,
                                                   channel);
        });
      }
    }

    const Params& params_;
    Shared& shared_;
    const int warp_;  // among the adders

    Accumulator<128> sums_[2];
    Accumulator<32> tail_;
  };

  // A number for a thread's two rows.
  TS_DEVICE static int row_pair(int warp) { return warp % kWarpgroupWarps * 8 + lane_index() / 4; }
};

template <class Config>
__global__ void __launch_bounds__(Sm90Wide<Config>::kThreads, 1)
    sm90_wide(const __grid_constant__ typename Sm90Wide<Config>::Params params) {
  using Kernel = Sm90Wide<Config>;
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = reinterpret_cast<typename Kernel::Shared&>(memory);

  if (threadIdx.x == 0) {
    shared.items.init(kWarpgroupWarps);
    shared.note_ring.init(kWarpgroupWarps);
    shared.slab_ring.init(kWarpgroupWarps);
    shared.band_ring.init(Kernel::kAdderWarps);
    shared.handover_ring.init(Kernel::kAdderWarps, kWarpgroupWarps * kWarpArrivals);
    shared.scheduler.init(2);
  }
  publish_barriers<Kernel::kBlocks>();

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Kernel::kProducerRegisters>();
    if (warp == 0) {
      Kernel::feed_scorer(params, shared);
    } else if (warp == 1) {
      shared.scheduler.run(params);
    } else if (warp == 2) {
      Kernel::feed_adders(params, shared);
    }
  } else if (warp < 2 * kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_alloc<Kernel::kScorerRegisters>();
    typename Kernel::Scorer(params, shared, warp - kWarpgroupWarps).run();
  } else {
    cutlass::arch::warpgroup_reg_alloc<Kernel::kAdderRegisters>();
    typename Kernel::Adder(params, shared, warp - 2 * kWarpgroupWarps).run();
  }
}

}  // namespace tilesieve
