// The main kernel of attention's backward pass on Hopper. docs/attention-kernels.md explains the schedule.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "attention/dq_layout.h"
#include "attention/hidden_scores.cuh"
#include "attention/sm90_params.h"
#include "attention/sm90_scheduler.cuh"
#include "attention/softmax.cuh"
#include "common/sm90_copy.cuh"
#include "common/sm90_mma.cuh"

#ifndef X_ORDER
#define X_ORDER 0
#endif
#ifndef X_R240
#define X_R240 0
#endif
#ifndef X_TURN
#define X_TURN 0
#endif

namespace tilesieve {

// Config gives Element, Mask (and with it the tile shape), kHeadSize and kScoreForm.
template <class Config>
struct Sm90Backward {
  using Element = typename Config::Element;
  using Mask = typename Config::Mask;

  static constexpr int kHeadSize = Config::kHeadSize;
  static constexpr int kQueryTile = Mask::kQueryTile;
  static constexpr int kKeyTile = Mask::kKeyTile;
  using Dq = DqLayout<kQueryTile, kHeadSize>;

  static constexpr int kConsumerWarps = Dq::kWarps;
  static constexpr int kThreads = kWarpgroupSize + kConsumerWarps * kWarpSize;
  static constexpr int kProducerRegisters = X_R240 || (kQueryTile > 64 && !Mask::kStoresKeys) ? 24 : 40;
  static constexpr int kConsumerRegisters = kProducerRegisters == 24 ? 240 : 232;
  static_assert(kKeyTile == kConsumerWarps * kWarpRows, "each consumer warp owns 16 keys");

  static constexpr int kStages = 2;
  // K is in use until an item's last product, so the next needs a buffer of its own if there is room for one.
  static constexpr int kKeyStages = kQueryTile == 80 ? 1 : 2;

  struct Step {
    Visit visit;
    int scratch;
  };

  struct Shared {
    SharedTile<kKeyTile, kHeadSize> k[kKeyStages];
    SharedTile<kKeyTile, kHeadSize> v;
    SharedTile<kQueryTile, kHeadSize> q[kStages];
    SharedTile<kQueryTile, kHeadSize> d_out[kStages];
    SharedTile<kQueryTile, kKeyTile> d_scores[2];
    Outbox<Dq::kPieceFloats * sizeof(float)> outboxes[kConsumerWarps];
    RowTerms<kQueryTile> row_terms[kStages];  // arrive with Q
    WorkItem items[kKeyStages];               // arrive with K
    Step steps[kStages];                      // arrive with Q
    Ring<kKeyStages> k_ring;
    Ring<1> v_ring;
    Ring<kStages> q_ring;
    Ring<kStages> d_out_ring;
    Barrier d_scores_stored;
    Scheduler scheduler;
  };
  static_assert(sizeof(Shared) <= kSm90SharedBytes, "the tiles do not fit in shared memory");

  // The loader warp. An item's query heads all visit the same tiles, and add to the same dK and dV.
  TS_DEVICE static void load(const BackwardParams& params, Shared& shared) {
    uint32_t items = 0;
    uint32_t step = 0;
    bool starts_item = true;
    for (uint32_t received = 0;; ++received) {
      const VisitBatch batch = shared.scheduler.receive(received);
      const WorkItem& item = batch.item;
      const Mask mask(params.mask, item.batch, item.head);
      const TileOrigin keys = {mask.keys().origin(item.tile), item.kv_head, item.batch};
      const auto load_k = [&] {
        Barrier& arrived = shared.k_ring.acquire(items, "a free K stage");
        if (elected()) {
          shared.items[items % kKeyStages] = item;
          arrived.arrive_expecting(item.tile < 0 ? 0 : sizeof(shared.k[0]));
          if (item.tile >= 0) load_tile(shared.k[items % kKeyStages], params.k, keys, arrived);
        }
      };
      if (item.tile < 0) return load_k();

      const int count = batch.count * params.schedule.heads_per_stream;
      for (int done = 0, i = 0, head = item.head; done < count; ++done, ++step) {
        if (done == greater(count - Scheduler::kLead, 0)) shared.scheduler.request_next(received);
        if (kKeyStages > 1 && starts_item) load_k();

        const Visit visit = batch.visit.from_lane(i).placed(starts_item, batch.ends_item && done == count - 1);
        const TileOrigin queries = {mask.queries().origin(visit.tile()), head, item.batch};
        const uint32_t stage = step % kStages;
        Barrier& q_arrived = shared.q_ring.acquire(step, "a free Q stage");
        if (elected()) {
          const int scratch = params.scratch.index(item.batch, head, visit.tile());
          shared.steps[stage] = {visit, scratch};
          q_arrived.arrive_expecting(sizeof(shared.q[0]) + sizeof(shared.row_terms[0]));
          load_tile(shared.q[stage], params.q, queries, q_arrived);
          load_bytes(shared.row_terms[stage], &params.scratch.terms<kQueryTile>(scratch),
                     q_arrived);
        }
        Barrier& d_out_arrived = shared.d_out_ring.acquire(step, "a free dO stage");
        if (elected()) {
          d_out_arrived.arrive_expecting(sizeof(shared.d_out[0]));
          load_tile(shared.d_out[stage], params.d_out, queries, d_out_arrived);
        }

        if (starts_item) {
          Barrier& v_arrived = shared.v_ring.acquire(items, "the V buffer");
          if (elected()) {
            v_arrived.arrive_expecting(sizeof(shared.v));
            load_tile(shared.v, params.v, keys, v_arrived);
          }
          if (kKeyStages == 1) load_k();
          ++items;
        }
        starts_item = visit.last();
        if (++i == batch.count) {
          i = 0;
          ++head;
        }
      }
    }
  }

  // A warpgroup that owns 64 keys. Its scores are transposed, keys by queries, so that P and dS feed the
  // products for dV and dK straight from registers.
  class Consumer {
   public:
    TS_DEVICE Consumer(const BackwardParams& params, Shared& shared, int warp)
        : params_(params), shared_(shared), warp_(warp) {}

    TS_DEVICE void run() {
      if (X_TURN && warpgroup() == 1) pass_turn();
      for (; receive_keys(); ++item_) {
        while (!visit_queries().last()) {
        }
        const WorkItem work = item();
        shared_.k_ring.release(item_);
        d_k_.for_each([&](float& value, int, int) { value *= params_.scale; });
        if (params_.dkv_parts == nullptr) {
          store(d_v_, params_.d_v, work);
          store(d_k_, params_.d_k, work);
        } else {
          store_part(d_k_, 0, work);
          store_part(d_v_, 1, work);
        }
      }
      outbox().drain();
    }

   private:
    using Scores = Accumulator<kQueryTile>;

    TS_DEVICE int warpgroup() const { return warp_ / kWarpgroupWarps; }
    TS_DEVICE int key_slot(int row) const { return warp_ * kWarpRows + Scores::row_in_warp(row); }
    TS_DEVICE const WorkItem& item() const { return shared_.items[item_ % kKeyStages]; }
    TS_DEVICE auto& k() const { return shared_.k[item_ % kKeyStages]; }
    TS_DEVICE auto& outbox() const { return shared_.outboxes[warp_]; }

    using Turn = NamedBarrier<2 * kWarpgroupSize>;
    TS_DEVICE void await_turn() const { Turn{3 + warpgroup()}.sync(); }
    TS_DEVICE void pass_turn() const { Turn{4 - warpgroup()}.arrive(); }

    TS_DEVICE bool receive_keys() {
      shared_.k_ring.wait(item_, "K");
      const WorkItem work = item();
      if (uniform(work.tile) < 0) return false;
      const Mask mask(params_.mask, work.batch, work.head);
      for (int row = 0; row < 2; ++row) keys_[row] = mask.key(work.tile, key_slot(row));
      shared_.v_ring.wait(item_, "V");

      // A weight of zero does not silence a NaN, so keys that nobody sees are overwritten.
      if constexpr (Mask::kStoresKeys) {
        for (int row = 0; row < 2; ++row) {
          if (!mask.unseen(keys_[row]) || Scores::first_column() != 0) continue;
          k().zero_row(key_slot(row));
          shared_.v.zero_row(key_slot(row));
          fence_for_async_readers();
        }
        NamedBarrier<kWarpgroupSize>{1 + warpgroup()}.sync();
      }
      return true;
    }

    TS_DEVICE Visit visit_queries() {
      const uint32_t stage = step_ % kStages;
      const auto& q = shared_.q[stage];
      const auto& d_out = shared_.d_out[stage];
      auto& d_scores = shared_.d_scores[step_ % 2];

      Scores p;
      Scores d_p;
      shared_.q_ring.wait(step_, "Q");
#ifdef X_DINIT
      d_p.for_each([&](float& value, int, int column) { value = -shared_.row_terms[stage].delta[d_p.first_column() + d_p.column_offset(column)]; });
#endif
      if (X_TURN) await_turn();
      start_product<Element>(p, rows_of(k(), warpgroup() * kWarpgroupRows), rows_of(q));
      shared_.d_out_ring.wait(step_, "dO");
#ifdef X_DINIT
      start_product<Element>(d_p, rows_of(shared_.v, warpgroup() * kWarpgroupRows), rows_of(d_out), true);
#else
      start_product<Element>(d_p, rows_of(shared_.v, warpgroup() * kWarpgroupRows), rows_of(d_out));
#endif
      if (X_TURN) pass_turn();

      const Visit visit = shared_.steps[stage].visit.from_lane(0);
      const bool accumulate = !visit.first();
      const int scratch = uniform(shared_.steps[stage].scratch);
      Fragment<Element, kQueryTile> weights;
      differentiate_softmax(p, d_p, visit, shared_.row_terms[stage], [&] {
        weights.pack(p);
        start_product<Element>(d_v_, weights, columns_of(d_out), accumulate);
      });

      Fragment<Element, kQueryTile> d_s;
#ifndef X_EARLY
      weights.pack(p);
#endif
      d_s.pack(d_p);
#ifndef X_EARLY
      pin(weights);
#endif
      d_s.store_transposed(d_scores, 0, warp_ * kWarpRows);
      fence_for_async_readers();
      shared_.d_scores_stored.arrive_as_warp();

      Accumulator<Dq::kPieceQueries> d_q;
      const auto start_d_q = [&] {
        shared_.d_scores_stored.wait(step_, "the other warps' dS");
        start_product<Element>(d_q, columns_of(k(), Dq::first_channel(warp_)), rows_of(d_scores, Dq::first_query(warp_)));
      };
      float* sums = params_.scratch.dq_sums + int64_t{scratch} * Dq::kTileFloats + warp_ * Dq::kPieceFloats;
      const auto add_d_q = [&] {
#if defined(X_RED)
#pragma unroll
        for (int i = 0; i < Dq::kPieceQueries / 8; ++i) {
          const float* v = d_q.values + 4 * i;
          asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(sums + (i * 32 + lane_index()) * 4), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]) : "memory");
        }
#elif !defined(X_NODQ)
        outbox().add(d_q, sums);
#else
        if (params_.scale == 123.f) outbox().add(d_q, sums);
#endif
      };
      if (X_TURN == 2) await_turn();
#ifndef X_EARLY
      start_product<Element>(d_v_, weights, columns_of(d_out), accumulate);
#endif
      if (visit.last()) shared_.v_ring.release(item_);
#if X_ORDER == 0
      start_product<Element>(d_k_, d_s, columns_of(q), accumulate);
      if (X_TURN == 2) pass_turn();
#ifdef X_WAITDV
      finish_products<1>(d_v_);
      shared_.d_out_ring.release(step_);
#endif
      start_d_q();
      finish_products<1>(d_v_, d_k_);
      shared_.q_ring.release(step_);
#ifndef X_WAITDV
      shared_.d_out_ring.release(step_);
#endif
      finish_products<0>(d_q);
      add_d_q();
#else
      if (X_TURN == 2) pass_turn();
      start_d_q();
      start_product<Element>(d_k_, d_s, columns_of(q), accumulate);
      finish_products<1>(d_v_, d_q);
      shared_.d_out_ring.release(step_);
      add_d_q();
      finish_products<0>(d_k_);
      shared_.q_ring.release(step_);
#endif
      ++step_;
      return visit;
    }

    // Takes the two products in flight, K Q^T and V dO^T, and leaves P and dS in their places.
    TS_DEVICE void differentiate_softmax(Scores& p, Scores& d_p, Visit visit, const RowTerms<kQueryTile>& terms, auto early) {
      constexpr bool kSoftcapped = Config::kScoreForm == ScoreForm::kSoftcapped;
      const auto of_query = [](const float* term, int column) {
        const float2 pair = reinterpret_cast<const float2*>(term + Scores::first_column())[column / 2 * 4];
        return column % 2 == 0 ? pair.x : pair.y;
      };

#ifdef X_PRE
      float lse2[Scores::kOwnColumns];
#pragma unroll
      for (int i = 0; i < Scores::kOwnColumns; ++i) { lse2[i] = of_query(terms.lse2, i); cute::warpgroup_fence_operand(lse2[i]); }
#endif
      HiddenQueries<kQueryTile> hidden;
      if (visit.partial()) {
        const Mask mask(params_.mask, item().batch, item().head);
        hidden.gather([&](int row, int first) { 
          const auto key = Mask::kStoresKeys ? keys_[row] : mask.key(item().tile, key_slot(row));
          return mask.hidden_queries(key, visit.tile(), first);
        });
      }

#ifdef X_FUSED
      finish_products<0>(p, d_p);
#else
      finish_products<1>(p);
#endif
      shape_scores<Config::kScoreForm>(p, params_.scores);
      if constexpr (kSoftcapped) {
        // The cap's slope goes into dP at once, which saves holding it in registers.
        finish_products<0>(d_p);
        d_p.for_each([&](float& value, int row, int column) {
          value = (value - of_query(terms.delta, column)) * (1 - p(row, column) * p(row, column));
        });
      }
#ifndef X_POST
      if (visit.partial()) hidden.fill(p, -kInfinity);
#endif
      p.for_each([&](float& score, int, int column) {
#ifdef X_PRE
        score = fast_exp2(score * params_.scores.outer - lse2[column]);
#else
        score = fast_exp2(score * params_.scores.outer - of_query(terms.lse2, column));
#endif
      });
#ifdef X_SPLIT
      pin(p);
      if (visit.last()) shared_.v_ring.wait(item_, "V");
#endif
#ifdef X_POST
      if (visit.partial()) hidden.fill(p, 0);
      pin(p);
#endif
#ifdef X_EARLY
      early();
      finish_products<1>(d_p);
#else
      finish_products<0>(d_p);
#endif
      d_p.for_each([&](float& value, int row, int column) {
#ifdef X_DINIT
 value *= p(row, column); return;
#endif
        value = p(row, column) * (kSoftcapped ? value : value - of_query(terms.delta, column));
      });
    }

    TS_DEVICE void store(Accumulator<kHeadSize>& gradient, const TensorMap& map, WorkItem work) {
      const int token = Mask(params_.mask, work.batch, work.head).keys().origin(work.tile) + warp_ * kWarpRows;
      Fragment<Element, kHeadSize> rows;
      rows.pack(gradient);
      outbox().store(rows, map, {token, work.kv_head, work.batch});
    }

    TS_DEVICE void store_part(Accumulator<kHeadSize>& gradient, int which, WorkItem work) {
      const auto keys = Mask(params_.mask, work.batch, work.head).keys();
      const Schedule& schedule = params_.schedule;
      const int64_t stream = work.batch * schedule.streams_per_batch + work.head / schedule.heads_per_stream;
      float* part = params_.dkv_parts + (which * schedule.streams + stream) * params_.mask.key_length * kHeadSize;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int64_t token = keys.token(work.tile, key_slot(row));
        if (token < 0) continue;
        auto* pairs = reinterpret_cast<float2*>(part + token * kHeadSize + gradient.first_column());
#pragma unroll
        for (int column = 0; column < gradient.kOwnColumns; column += 2) {
          pairs[gradient.column_offset(column) / 2] = {gradient(row, column), gradient(row, column + 1)};
        }
      }
    }

    const BackwardParams& params_;
    Shared& shared_;
    const int warp_;  // among the consumers

    uint32_t item_ = 0;
    uint32_t step_ = 0;
    typename Mask::Key keys_[2];
    Accumulator<kHeadSize> d_k_;
    Accumulator<kHeadSize> d_v_;
  };
};

template <class Config>
__global__ void __launch_bounds__(Sm90Backward<Config>::kThreads, 1)
    sm90_backward(const __grid_constant__ BackwardParams params) {
  using Kernel = Sm90Backward<Config>;
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = reinterpret_cast<typename Kernel::Shared&>(memory);

  if (threadIdx.x == 0) {
    shared.k_ring.init(Kernel::kConsumerWarps);
    shared.v_ring.init(Kernel::kConsumerWarps);
    shared.q_ring.init(Kernel::kConsumerWarps);
    shared.d_out_ring.init(Kernel::kConsumerWarps);
    shared.d_scores_stored.init(Kernel::kConsumerWarps);
    shared.scheduler.init();
  }
  publish_barriers();

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Kernel::kProducerRegisters>();
    if (warp == 0) {
      Kernel::load(params, shared);
    } else if (warp == 1) {
      shared.scheduler.template run<FromKeyTile, typename Kernel::Mask>(params.schedule, params.next_ticket,
                                                                        params.mask);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<Kernel::kConsumerRegisters>();
    typename Kernel::Consumer(params, shared, warp - kWarpgroupWarps).run();
  }
}

}  // namespace tilesieve
