// Attention's forward pass on Hopper. docs/attention-kernels.md explains the schedule.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "attention/sm90_forward_mask.cuh"
#include "attention/sm90_grid_copy.cuh"
#include "attention/sm90_params.h"
#include "attention/sm90_scheduler.cuh"
#include "attention/softmax.cuh"
#include "common/sm90_copy.cuh"
#include "common/sm90_mma.cuh"

namespace tilesieve {

// Config gives Element, Mask (and with it the tile shape), kHeadSize, kScoreForm and kWidth: how many of
// a tile's keys each warpgroup multiplies.
template <class Config>
struct Sm90Forward {
  using Element = typename Config::Element;
  using Mask = typename Config::Mask;
  using Params = ForwardParams<typename Mask::Params>;
  using Hidden = HiddenKeys<Mask, Config::kWidth>;

  static constexpr bool kOnGrid = kIsOnGrid<typename Mask::Params>;
  static constexpr int kHeadSize = Config::kHeadSize;
  static constexpr int kQueryTile = Mask::kQueryTile;
  static constexpr int kKeyTile = Mask::kKeyTile;
  // A query tile too tall for one block is shared by a cluster, which fetches each K and V once.
  static constexpr int kBlocks = kQueryTile == 256 ? 2 : 1;
  static constexpr int kBlockRows = kQueryTile / kBlocks;
  static constexpr int kConsumers = kBlockRows / kWarpgroupRows;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupSize;
  static constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 232 : 160;

  // In registers, Q spares the tensor cores a third of their shared-memory reads, and frees its buffer at
  // once. Only the plainest kernels have the room.
  static constexpr bool kQueryInRegisters = kConsumers == 2 && Config::kScoreForm == ScoreForm::kScaled;
  static constexpr int kQueryStages = kQueryInRegisters || kHeadSize > 64 ? 1 : 2;
  static constexpr int kStages = kHeadSize > 64 ? 2 : 4;
  static constexpr int kOwnKeys = Accumulator<Config::kWidth>::kOwnColumns;
  // An item's record outlives its Q: it is read once more while the next item starts.
  static constexpr int kItemSlots = 4;

  struct Shared {
    SharedTile<kBlockRows, kHeadSize> q[kQueryStages];
    SharedTile<kKeyTile, kHeadSize> k[kStages];
    SharedTile<kKeyTile, kHeadSize> v[kStages];
    SharedTile<kWarpRows, kHeadSize> outboxes[kConsumerWarps];
    typename Hidden::Staged masks[kStages];  // arrive with K, for partial tiles
    WorkItem items[kItemSlots];              // arrive with Q
    Visit visits[kStages];                   // arrive with K
    Ring<kQueryStages> q_ring;
    Ring<kStages, kBlocks> k_ring;
    Ring<kStages, kBlocks> v_ring;
    Scheduler scheduler;
    PairedTickets paired_tickets;
    typename Hidden::Masker masker;
  };
  static_assert(sizeof(Shared) <= kSm90SharedBytes, "the tiles do not fit in shared memory");

  TS_DEVICE static int first_block_row() { return blockIdx.x % kBlocks * kBlockRows; }

  // The loader warp. V trails K by one visit, which is the order in which the consumers need and free them.
  TS_DEVICE static void load(const Params& params, Shared& shared) {
    uint32_t items = 0;
    uint32_t step = 0;
    TileOrigin trailing{};
    const auto load_trailing_v = [&] {
      if (step == 0) return;
      Barrier& arrived = shared.v_ring.acquire(step - 1, "a free V stage");
      if (elected()) {
        arrived.arrive_expecting(sizeof(shared.v[0]));
        load_shared_tile<kBlocks>(shared.v[(step - 1) % kStages], params.v, trailing, arrived);
      }
    };

    bool starts_item = true;
    for (uint32_t received = 0;; ++received) {
      const VisitBatch batch = shared.scheduler.receive(received);
      const WorkItem& item = batch.item;
      const Mask mask(params.mask, item.batch, item.head);
      if (starts_item) {
        Barrier& arrived = shared.q_ring.acquire(items, "a free Q stage");
        if (elected()) {
          shared.items[items % kItemSlots] = item;
          arrived.arrive_expecting(item.tile < 0 ? 0 : sizeof(shared.q[0]));
          if (item.tile >= 0) {
            const TileOrigin origin = {mask.queries().origin(item.tile) + first_block_row(), item.head,
                                       item.batch};
            load_tile(shared.q[items % kQueryStages], params.q, origin, arrived, kUsedOnce);
          }
        }
        if (item.tile < 0) break;
        ++items;
      }

      for (int i = 0; i < batch.count; ++i, ++step) {
        if (i == greater(batch.count - Scheduler::kLead, 0)) shared.scheduler.request_next(received);
        const Visit visit =
            batch.visit.from_lane(i).placed(starts_item, batch.ends_item && i == batch.count - 1);
        const TileOrigin origin = {mask.keys().origin(visit.tile()), item.kv_head, item.batch};
        const uint32_t stage = step % kStages;
        Barrier& arrived = shared.k_ring.acquire(step, "a free K stage");
        if (elected()) {
          const bool with_keys = Mask::kStoresKeys && visit.partial();
          shared.visits[stage] = visit;
          arrived.arrive_expecting(sizeof(shared.k[0]) + (with_keys ? sizeof(shared.masks[0]) : 0));
          load_shared_tile<kBlocks>(shared.k[stage], params.k, origin, arrived);
          if constexpr (Mask::kStoresKeys) {
            if (with_keys) load_bytes(shared.masks[stage].keys, mask.stored_keys(visit.tile()), arrived);
          }
        }
        load_trailing_v();
        trailing = origin;
        starts_item = visit.last();
      }
    }
    load_trailing_v();
    shared.k_ring.outlast_consumers(step);
    shared.v_ring.outlast_consumers(step);
  }

  // The masker warp, which only a grid has. It follows the loader's visits, and shares in filling K's stages.
  TS_DEVICE static void stage_masks(const Params& params, Shared& shared) {
    uint32_t step = 0;
    for (uint32_t received = 0;; ++received) {
      const VisitBatch batch = shared.scheduler.receive(received);
      if (batch.item.tile < 0) return;
      shared.scheduler.request_next(received);
      shared.masker.start(params.mask, batch.item.tile);
      for (int i = 0; i < batch.count; ++i, ++step) {
        const Visit visit = batch.visit.from_lane(i);
        Barrier& arrived = shared.k_ring.acquire(step, "a free stage for a mask");
        if (visit.partial())
          shared.masker.stage(params.mask, batch.item, visit.tile(), shared.masks[step % kStages]);
        arrived.arrive_as_warp();
      }
    }
  }

  // A warpgroup that owns 64 query rows. All its items form one stream of steps. A step starts the scores of
  // one visit and the output product of the visit before, even where that belongs to the previous item, so
  // the tensor cores do not pause between items.
  class Consumer {
   public:
    TS_DEVICE Consumer(const Params& params, Shared& shared, int warp)
        : params_(params), shared_(shared), warp_(warp) {}

    TS_DEVICE void run() {
      if (!receive_query()) return;
      if (warpgroup() == kConsumers - 1) pass_turn();

      receive_key();
      await_turn();
      start_scores();
      pass_turn();
      finish_products<0>(scores_);
      prepare_scores();
      softmax_.weigh<0, kOwnKeys>(scores_, params_.scores.outer);
      weights_.pack(scores_);

      while (true) {
        const bool accumulate = !visit_.first();
        const bool new_item = visit_.last();
        const int first_value = hidden_.first_key;
        ++step_;
        clear_unseen_values();
        if (new_item) {
          ++item_;
          if (!receive_query()) return finish(first_value, accumulate);
        }
        receive_key();

        await_turn();
        start_scores();
        start_output(first_value, accumulate);
        pass_turn();

        float output_scale[2];
        if (new_item) close_rows(output_scale);
        finish_products<1>(scores_);
        const bool decayed = prepare_scores();

        // The output product ends about halfway through the exponentials; the rest hide the packing.
        softmax_.weigh<0, kOwnKeys / 2>(scores_, params_.scores.outer);
        softmax_.settle();
        finish_products<0>(output_);
        shared_.v_ring.release(step_ - 1);
        softmax_.weigh<kOwnKeys / 2, kOwnKeys>(scores_, params_.scores.outer);
        weights_.pack(scores_);
        if (new_item) {
          store_output(output_scale);
        } else if (decayed) {
          scale_output(decay_);
        }
      }
    }

   private:
    TS_DEVICE int warpgroup() const { return warp_ / kWarpgroupWarps; }
    TS_DEVICE int first_row() const { return first_block_row() + warp_ * kWarpRows; }
    TS_DEVICE const WorkItem& item(uint32_t index) const { return shared_.items[index % kItemSlots]; }

    // Warpgroups take turns at the tensor cores, so that one's softmax falls under the others' products.
    using Turn = NamedBarrier<2 * kWarpgroupSize>;
    TS_DEVICE int place() const { return kOnGrid ? unhoisted(warpgroup()) : warpgroup(); }
    TS_DEVICE void await_turn() const { Turn{1 + place()}.sync(); }
    TS_DEVICE void pass_turn() const { Turn{place() == kConsumers - 1 ? 1 : 2 + place()}.arrive(); }

    TS_DEVICE bool receive_query() {
      shared_.q_ring.wait(item_, "Q");
      if (uniform(item(item_).tile) < 0) return false;
      if constexpr (kQueryInRegisters) {
        query_.load(shared_.q[0], warp_ * kWarpRows);
        shared_.q_ring.release(item_);
      }
      return true;
    }

    TS_DEVICE void receive_key() {
      shared_.k_ring.wait(step_, "K");
      visit_ = shared_.visits[step_ % kStages].from_lane(0);
      if (visit_.partial())
        hidden_.find(params_.mask, item(item_), first_row(), visit_.tile(), shared_.masks[step_ % kStages]);
    }

    // A weight of zero does not silence a NaN, so the values of keys that nobody sees are overwritten.
    TS_DEVICE void clear_unseen_values() {
      if (!visit_.partial() || !__any_sync(kAllLanes, hidden_.unseen != 0)) return;
      shared_.v_ring.wait(step_ - 1, "V");
      static_assert(Hidden::kShare <= kConsumerWarps,
                    "all warps hold the same keys, and each clears one a lane");
      if (hidden_.unseen >> warp_ & 1) shared_.v[(step_ - 1) % kStages].zero_row(Hidden::slot(warp_));
      hidden_.unseen = 0;
      fence_for_async_readers();
      NamedBarrier<kConsumerWarps * kWarpSize>{1 + kConsumers}.sync();
    }

    TS_DEVICE void start_scores() {
      const auto keys = rows_of(shared_.k[step_ % kStages], hidden_.first_key);
      if constexpr (kQueryInRegisters) {
        start_product<Element>(scores_, query_, keys);
      } else {
        start_product<Element>(scores_,
                               rows_of(shared_.q[item_ % kQueryStages], warpgroup() * kWarpgroupRows), keys);
      }
    }

    TS_DEVICE void start_output(int first_value, bool accumulate) {
      shared_.v_ring.wait(step_ - 1, "V");
      start_product<Element>(output_, weights_, columns_of(shared_.v[(step_ - 1) % kStages], 0, first_value),
                             accumulate);
    }

    // Everything before the exponentials. Returns whether the output so far must decay.
    TS_DEVICE bool prepare_scores() {
      shared_.k_ring.release(step_);
      if (!kQueryInRegisters && visit_.last()) shared_.q_ring.release(item_);
      scores_.for_each(
          [&](float& score, int, int) { score = shaped<Config::kScoreForm>(score, params_.scores); });
      if (visit_.partial()) hidden_.fill(scores_, -kInfinity);
      return softmax_.rebase(scores_, params_.scores.outer, decay_);
    }

    // Writes the previous item's LSE and starts the softmax afresh.
    TS_DEVICE void close_rows(float (&output_scale)[2]) {
      const WorkItem work = item(item_ - 1);
      const auto queries = Mask(params_.mask, work.batch, work.head).queries();
      const Sinks& sinks = params_.sinks;
      const float sink = sinks.data ? sinks.data[work.head * sinks.stride] * kLog2E : -kInfinity;
      float* lse = params_.lse + int64_t{work.stream} * query_count(params_.mask);
      const OnlineSoftmax::Row rows[] = {softmax_.finish(0, sink), softmax_.finish(1, sink)};
      // Of the four lanes that share two rows, the first two write one each.
      const uint32_t lane = unhoisted_lane_index();
      const int token = queries.token(work.tile, first_row() + lane / 4 + lane % 2 * 8);
      if (token >= 0 && lane % 4 < 2) lse[token] = lane % 2 == 0 ? rows[0].lse : rows[1].lse;
      output_scale[0] = rows[0].output_scale;
      output_scale[1] = rows[1].output_scale;
      softmax_ = {};
    }

    TS_DEVICE void scale_output(const float (&scale)[2]) {
      output_.for_each([&](float& value, int row, int) { value *= scale[row]; });
    }

    TS_DEVICE void store_output(const float (&output_scale)[2]) {
      const WorkItem work = item(item_ - 1);
      const int token = Mask(params_.mask, work.batch, work.head).queries().origin(work.tile) + first_row();
      scale_output(output_scale);
      Fragment<Element, kHeadSize> rows;
      rows.pack(output_);
      await_departure();
      send_rows(rows, shared_.outboxes[warp_], params_.out, {token, work.head, work.batch});
    }

    TS_DEVICE void finish(int first_value, bool accumulate) {
      await_turn();
      start_output(first_value, accumulate);
      if (warpgroup() != kConsumers - 1) pass_turn();
      float output_scale[2];
      close_rows(output_scale);
      finish_products<0>(output_);
      shared_.v_ring.release(step_ - 1);
      store_output(output_scale);
      await_departure();
    }

    const Params& params_;
    Shared& shared_;
    const int warp_;  // among the consumers

    uint32_t item_ = 0;
    uint32_t step_ = 0;
    Visit visit_;
    Hidden hidden_;
    OnlineSoftmax softmax_;
    float decay_[2];

    Fragment<Element, kHeadSize> query_;
    Accumulator<Config::kWidth> scores_;
    Fragment<Element, Config::kWidth> weights_;
    Accumulator<kHeadSize> output_;
  };
};

template <class Config>
__global__ void __launch_bounds__(Sm90Forward<Config>::kThreads, 1)
    sm90_forward(const __grid_constant__ typename Sm90Forward<Config>::Params params) {
  using Kernel = Sm90Forward<Config>;
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = reinterpret_cast<typename Kernel::Shared&>(memory);

  if (threadIdx.x == 0) {
    shared.q_ring.init(Kernel::kConsumerWarps);
    shared.k_ring.init(Kernel::kConsumerWarps, Kernel::kOnGrid ? 1 + kWarpArrivals : 1);
    shared.v_ring.init(Kernel::kConsumerWarps);
    shared.scheduler.init(Kernel::kOnGrid ? 2 : 1);
    if constexpr (Kernel::kBlocks > 1) shared.paired_tickets.init();
  }
  publish_barriers<Kernel::kBlocks>();

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Kernel::kProducerRegisters>();
    if (warp == 0) {
      Kernel::load(params, shared);
    } else if (warp == 1) {
      uint32_t round = 0;
      shared.scheduler.template run<FromQueryTile<typename Kernel::Mask>>(params, [&] {
        if constexpr (Kernel::kBlocks == 1) return draw_ticket(params.next_ticket);
        return shared.paired_tickets.next(round++, params.next_ticket, params.schedule.tickets());
      });
    } else if constexpr (Kernel::kOnGrid) {
      if (warp == 2) Kernel::stage_masks(params, shared);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<Kernel::kConsumerRegisters>();
    typename Kernel::Consumer(params, shared, warp - kWarpgroupWarps).run();
  }
}

}  // namespace tilesieve
