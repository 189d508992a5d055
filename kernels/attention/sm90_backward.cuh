// Attention's backward pass on Hopper, in one kernel, for heads up to 128. docs/attention-kernels.md explains
// the schedule.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "attention/sm90_dq_sums.cuh"
#include "attention/sm90_results.cuh"
#include "attention/sm90_softmax_gradient.cuh"
#include "common/sm90_mma.cuh"

namespace tilesieve {

template <class Config>
struct Sm90Backward {
  using Element = typename Config::Element;
  using Mask = typename Config::Mask;
  using Own = KeySide<Config>;
  using Params = BackwardParams<typename Mask::Params>;

  static constexpr bool kOnGrid = kIsOnGrid<typename Mask::Params>;
  static constexpr int kHeadSize = Config::kHeadSize;
  static constexpr int kValueSize = Config::kValueSize;
  static constexpr int kQueryTile = Mask::kQueryTile;
  static constexpr int kKeyTile = Mask::kKeyTile;

  static constexpr int kConsumerWarps = kKeyTile / kWarpRows;
  static constexpr int kThreads = kWarpgroupSize + kConsumerWarps * kWarpSize;
  static constexpr int kProducerRegisters = 40;
  static constexpr int kConsumerRegisters = 232;
  using Dq = DqSums<Element, SharedTile<kKeyTile, kHeadSize>::kSlabs, Mask>;
  static constexpr int kStages = 2;
  static_assert(Dq::kPieces == kConsumerWarps, "each consumer warp computes one piece of dQ");

  struct Step {
    Visit visit;
    int scratch_index;
  };

  // K is in use until an item's last product, so it has two stages. The one just spent then carries dV out.
  union KeyStage {
    SharedTile<kKeyTile, kHeadSize> k;
    SharedTile<kWarpRows, kValueSize> d_v[kConsumerWarps];
  };
  static_assert(sizeof(KeyStage) == sizeof(KeyStage::k), "V may not have more slabs than K");
  union Outbox {
    DqPiece d_q;
    SharedTile<kWarpRows, kHeadSize> d_k;
  };

  struct Shared {
    KeyStage keys[kStages];
    SharedTile<kKeyTile, kValueSize> v;
    SharedTile<kQueryTile, kHeadSize> q[kStages];
    SharedTile<kQueryTile, kValueSize> d_out[kStages];
    SharedTile<kQueryTile, kKeyTile> d_scores[2];
    Outbox outboxes[kConsumerWarps];
    RowTerms<kQueryTile> row_terms[kStages];  // arrive with Q
    Step steps[kStages];                      // arrive with Q
    WorkItem items[kStages];                  // arrive with K
    Ring<kStages> k_ring;
    Ring<1> v_ring;
    Ring<kStages> q_ring;
    Ring<kStages> d_out_ring;
    Barrier d_scores_stored;
    Scheduler scheduler;
  };
  static_assert(sizeof(Shared) <= kSm90SharedBytes, "the tiles do not fit in shared memory");

  // The loader warp.
  TS_DEVICE static void load(const Params& params, Shared& shared) {
    uint32_t items = 0;
    uint32_t step = 0;
    bool starts_item = true;
    for (uint32_t received = 0;; ++received) {
      const VisitBatch batch = shared.scheduler.receive(received);
      const WorkItem& item = batch.item;
      const Mask mask(params.mask, item.batch, item.head);
      const TileOrigin keys = {mask.keys().origin(item.tile), item.kv_head, item.batch};
      if (starts_item) {
        Barrier& arrived = shared.k_ring.acquire(items, "a free K stage");
        if (elected()) {
          shared.items[items % kStages] = item;
          arrived.arrive_expecting(item.tile < 0 ? 0 : sizeof(KeyStage));
          if (item.tile >= 0) load_tile(shared.keys[items % kStages].k, params.k, keys, arrived, kUsedOnce);
        }
        if (item.tile < 0) return;
      }

      const int count = batch.count * params.schedule.streams.heads;
      for (int done = 0, i = 0, head = item.head; done < count; ++done, ++step) {
        if (done == greater(count - Scheduler::kLead, 0)) shared.scheduler.request_next(received);
        const Visit visit =
            batch.visit.from_lane(i).placed(starts_item, batch.ends_item && done == count - 1);
        const TileOrigin queries = {mask.queries().origin(visit.tile()), head, item.batch};
        const uint32_t stage = step % kStages;

        Barrier& d_out_arrived = shared.d_out_ring.acquire(step, "a free dO stage");
        if (elected()) {
          d_out_arrived.arrive_expecting(sizeof(shared.d_out[0]));
          load_tile(shared.d_out[stage], params.d_out, queries, d_out_arrived);
        }
        Barrier& q_arrived = shared.q_ring.acquire(step, "a free Q stage");
        if (elected()) {
          const int index = params.scratch.index(item.batch, head, visit.tile());
          shared.steps[stage] = {visit, index};
          q_arrived.arrive_expecting(sizeof(shared.q[0]) + sizeof(shared.row_terms[0]));
          load_tile(shared.q[stage], params.q, queries, q_arrived);
          load_bytes(shared.row_terms[stage], &params.scratch.terms<kQueryTile>(index), q_arrived);
          // An item's first visits tend to be their tiles' first. An addition that misses L2 holds up the
          // copy engine, and with it every load behind.
          if (done < kStages) prefetch_bytes_to_l2(Dq(params).pieces(index), Dq::kPieces * sizeof(DqPiece));
        }
        if (starts_item) {
          Barrier& v_arrived = shared.v_ring.acquire(items++, "the V buffer");
          if (elected()) {
            v_arrived.arrive_expecting(sizeof(shared.v));
            load_tile(shared.v, params.v, keys, v_arrived, kUsedOnce);
          }
        }

        starts_item = visit.last();
        if (++i == batch.count) {
          i = 0;
          ++head;
        }
      }
    }
  }

  // A warpgroup that owns 64 keys.
  class Consumer {
   public:
    TS_DEVICE Consumer(const Params& params, Shared& shared, int warp)
        : params_(params), shared_(shared), warp_(warp) {}

    TS_DEVICE void run() {
      for (bool more = receive_item(); more;) {
        clear_unseen_keys();
        while (!visit_queries().last()) {
        }
        ++item_;
        store_d_v();
        more = receive_item();
        store_d_k();
      }
      retire_previous_item();
    }

   private:
    using Scores = Accumulator<kQueryTile>;
    using Hidden = typename Own::Hidden;
    static constexpr int kHalfBlocks = Fragment<Element, kQueryTile / 2>::kBlocks;

    TS_DEVICE int warpgroup() const { return warp_ / kWarpgroupWarps; }
    TS_DEVICE int first_key() const { return warp_ * kWarpRows; }
    TS_DEVICE const WorkItem& item(uint32_t index) const { return shared_.items[index % kStages]; }
    TS_DEVICE Mask mask(uint32_t index) const { return {params_.mask, item(index).batch, item(index).head}; }
    TS_DEVICE auto& k() const { return shared_.keys[item_ % kStages].k; }

    TS_DEVICE bool receive_item() {
      shared_.k_ring.wait(item_, "K");
      const int tile = uniform(item(item_).tile);
      if (tile >= 0) key_ = mask(item_).key(tile, first_key() + Hidden::own_row());
      return tile >= 0;
    }

    // A weight of zero does not silence a NaN, so keys that nobody sees are overwritten.
    TS_DEVICE void clear_unseen_keys() {
      shared_.v_ring.wait(item_, "V");
      if constexpr (Mask::kStoresKeys || kOnGrid) {
        if (mask(item_).unseen(key_) && Hidden::is_first_with_row()) {
          k().zero_row(first_key() + Hidden::own_row());
          shared_.v.zero_row(first_key() + Hidden::own_row());
          fence_for_async_readers();
        }
        __syncwarp();  // enough: these rows reach other warps only in dQ, after the barrier on dS
      }
    }

    TS_DEVICE Visit visit_queries() {
      const uint32_t stage = step_ % kStages;
      const auto& q = shared_.q[stage];
      const auto& d_out = shared_.d_out[stage];
      auto& d_scores = shared_.d_scores[step_ % 2];

      Scores p;
      Scores d_p;
      shared_.q_ring.wait(step_, "Q");
      const Step step = shared_.steps[stage];
      start_product<Element>(p, rows_of(k(), warpgroup() * kWarpgroupRows), rows_of(q));
      shared_.d_out_ring.wait(step_, "dO");
      start_product<Element>(d_p, rows_of(shared_.v, warpgroup() * kWarpgroupRows), rows_of(d_out));
      const Visit visit = step.visit.from_lane(0);
      Hidden hidden;
      if (visit.partial()) {
        const uint32_t blank = Mask::kStoresKeys ? visit.blank() : 0;
        hidden.gather(
            [&](int first) { return mask(item_).hidden_queries(key_, visit.tile(), first) | blank; });
      }
      finish_products<0>(p, d_p);
      if (visit.partial()) hidden.fill(p, -kInfinity);

      // In two halves, so that the first half's share of dV runs under the second half's exponentials.
      Fragment<Element, kQueryTile / 2> weights[2];
      Fragment<Element, kQueryTile> d_s;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int i = 0; i < kHalfBlocks; ++i) {
          const int block = half * kHalfBlocks + i;
          differentiate_softmax(p, d_p, block, shared_.row_terms[stage]);
          weights[half].pack_block(i, p, block);
          d_s.pack_block(block, d_p, block);
          d_s.store_block_transposed(block, d_scores, first_key());
        }
        start_product<Element>(d_v_, weights[half], columns_of(d_out).from_block(half * kHalfBlocks),
                               half > 0 || !visit.first());
      }
      fence_for_async_readers();
      shared_.d_scores_stored.arrive_as_warp();
      if (visit.last()) shared_.v_ring.release(item_);

      // dK comes last, to keep the tensor cores busy while dQ is sent off.
      Accumulator<kSlabColumns> d_q;
      const int piece = warpgroup() * kWarpgroupWarps;
      shared_.d_scores_stored.wait(step_, "the other warps' dS");
      start_product<Element>(d_q, rows_of(d_scores, Dq::first_query(piece)),
                             columns_of(k(), Dq::first_channel(piece)));
      start_product<Element>(d_k_, d_s, columns_of(q), !visit.first());
      if (visit.first()) retire_previous_item();
      await_departure();

      finish_products<1>(d_v_, d_q);
      shared_.d_out_ring.release(step_);
      DqPiece& outbox = shared_.outboxes[warp_].d_q;
      outbox.store(d_q);
      send_terms(outbox, Dq(params_).pieces(uniform(step.scratch_index)) + warp_);

      finish_products<0>(d_k_);
      shared_.q_ring.release(step_++);
      return visit;
    }

    // Turns 16 queries' scores into P, and their dP into dS.
    TS_DEVICE void differentiate_softmax(Scores& p, Scores& d_p, int block,
                                         const RowTerms<kQueryTile>& terms) {
      p.for_each([&](float& score, int row, int column) {
        if (column / 4 != block) return;
        const Weight weight =
            weight_of<Config::kScoreForm>(score, params_.scores, Own::Rows::lse2(terms, row, column));
        score = weight.value;
        d_p(row, column) = score * ((d_p(row, column) - Own::Rows::delta(terms, row, column)) * weight.slope);
      });
    }

    TS_DEVICE bool sums_are_split() const { return Own::kMaySplitSums && params_.d_heads.parts != nullptr; }
    TS_DEVICE WarpResults<Own> results() const { return {params_, item(item_ - 1), first_key()}; }

    TS_DEVICE void store_d_v() {
      if (sums_are_split()) return results().store_part(d_v_, params_.d_values);
      NamedBarrier<kConsumerWarps * kWarpSize>{1}.sync();
      store(d_v_, shared_.keys[(item_ - 1) % kStages].d_v[warp_], params_.d_v_map);
    }

    TS_DEVICE void store_d_k() {
      d_k_.for_each([&](float& value, int, int) { value *= params_.scale; });
      if (sums_are_split()) return results().store_part(d_k_, params_.d_heads);
      await_departure</*dV*/ 1>();
      store(d_k_, shared_.outboxes[warp_].d_k, params_.d_k_map);
    }

    template <int kColumns>
    TS_DEVICE void store(const Accumulator<kColumns>& gradient, auto& through, const auto& map) {
      const WorkItem& work = item(item_ - 1);
      Fragment<Element, kColumns> rows;
      rows.pack(gradient);
      send_rows(rows, through, map,
                {mask(item_ - 1).keys().origin(work.tile) + first_key(), work.kv_head, work.batch});
    }

    // Put off until the next item is under way, by when the sends have had their time.
    TS_DEVICE void retire_previous_item() {
      if (item_ == 0) return;
      await_delivery();
      Dq(params_).report_done(item(item_ - 1).stream, item(item_ - 1).tile);
      shared_.k_ring.release(item_ - 1);
    }

    const Params& params_;
    Shared& shared_;
    const int warp_;  // among the consumers

    uint32_t item_ = 0;
    uint32_t step_ = 0;
    typename Mask::Key key_;
    Accumulator<kHeadSize> d_k_;
    Accumulator<kValueSize> d_v_;
  };
};

template <class Config>
__global__ void __launch_bounds__(Sm90Backward<Config>::kThreads, 1)
    sm90_backward(const __grid_constant__ typename Sm90Backward<Config>::Params params) {
  using Kernel = Sm90Backward<Config>;
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = reinterpret_cast<typename Kernel::Shared&>(memory);

  if (threadIdx.x == 0) {
    shared.k_ring.init(Kernel::kConsumerWarps);
    shared.v_ring.init(Kernel::kConsumerWarps);
    shared.q_ring.init(Kernel::kConsumerWarps);
    shared.d_out_ring.init(Kernel::kConsumerWarps);
    shared.d_scores_stored.init(Kernel::kConsumerWarps * kWarpArrivals);
    shared.scheduler.init();
  }
  publish_barriers();

  // Two warps close query tiles from the start, and the consumers join them once they are done.
  const typename Kernel::Dq d_q(params);
  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Kernel::kProducerRegisters>();
    if (warp == 0) {
      Kernel::load(params, shared);
    } else if (warp == 1) {
      shared.scheduler.template run<FromKeyTile<typename Kernel::Mask>>(
          params, [&] { return draw_ticket(params.next_ticket); });
    } else if (d_q.worth_overlapping()) {
      d_q.template close_remaining<1>();
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<Kernel::kConsumerRegisters>();
    typename Kernel::Consumer(params, shared, warp - kWarpgroupWarps).run();
    d_q.template close_remaining<4>();
  }
}

}  // namespace tilesieve
