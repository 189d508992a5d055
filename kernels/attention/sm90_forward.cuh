// Attention's forward pass on Hopper, for heads up to 256. docs/attention-kernels.md explains the schedule.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "attention/sm90_feed.cuh"
#include "attention/sm90_results.cuh"
#include "attention/sm90_values.cuh"

namespace tilesieve {

// Config is as the sides take it, and also gives kMaxima and kFp8, under which Element is the output's type
// alone.
template <class Config>
struct Sm90Forward {
  using Element = typename Config::Element;
  using Mask = typename Config::Mask;
  using Own = QuerySide<Config>;
  using Params = ForwardParams<typename Mask::Params>;

  static constexpr bool kOnGrid = kIsOnGrid<typename Mask::Params>;
  static constexpr bool kFp8 = Config::kFp8;
  static constexpr int kHeadSize = Config::kHeadSize;
  static constexpr int kValueSize = Config::kValueSize;
  static constexpr int kSize = greater(kHeadSize, kValueSize);
  static constexpr int kConsumers = Own::kBlockRows / kWarpgroupRows;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupSize;
  static constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 232 : 160;
  static constexpr int kOwnKeys = Accumulator<Config::kWidth>::kOwnColumns;

  // In registers, Q spares the tensor cores a third of their shared-memory reads, and frees its buffer at
  // once. Only the plainest kernels have the room.
  static constexpr bool kQueryInRegisters = kConsumers == 2 && Config::kScoreForm == ScoreForm::kScaled &&
                                            kSize <= 128 && !kFp8 && !Config::kMaxima;
  static constexpr bool kHasOutboxes = kSize <= 128;

  static constexpr FeedShape feed_shape() {
    const int per_column = kFp8 ? 2 : 1;
    const bool one_slab = kSize / per_column <= kSlabColumns;
    const int query_stages = one_slab && !kQueryInRegisters ? 2 : 1;
    const int stages = one_slab ? 4 - kFp8 : 2;
    return {.head_columns = kHeadSize / per_column,
            .value_columns = kValueSize / per_column,
            .own_stages = query_stages,
            .head_stages = stages,
            .value_stages = kFp8 ? 2 : stages,
            .own_is_free_early = kQueryInRegisters || query_stages > 1,
            .values_trail = !kFp8};
  }
  using Inputs = Feed<Config, feed_shape()>;
  using Output =
      cuda::std::conditional_t<kFp8, WeightedFp8Values<kValueSize, kWarpgroupWarps - Inputs::kWarps>,
                               WeightedValues<Element, Config::kWidth, kValueSize>>;
  using Staging = typename Output::Staging;

  struct NoOutboxes {};
  struct Shared {
    Inputs feed;
    cuda::std::conditional_t<kHasOutboxes, SharedTile<kWarpRows, kValueSize>[kConsumerWarps], NoOutboxes>
        outboxes;
    Staging staging;
  };
  static_assert(sizeof(Shared) <= kSm90SharedBytes, "the tiles do not fit in shared memory");

  // A warpgroup that owns 64 query rows. All its items form one stream of steps. A step starts the scores of
  // one visit and the output product of the visit before, even where that belongs to the previous item, so
  // the tensor cores do not pause between items.
  class Consumer {
   public:
    TS_DEVICE Consumer(const Params& params, Shared& shared, int warp)
        : params_(params), shared_(shared), feed_(shared.feed), warp_(warp) {}

    TS_DEVICE void run() {
      if (!receive_query()) return;
      if (warpgroup() == kConsumers - 1) pass_turn();

      receive_key();
      await_turn();
      start_scores();
      pass_turn();
      finish_products<0>(scores_);
      prepare_scores();
      softmax_.weigh<0, kOwnKeys>(scores_, score_scale().outer);
      output_.take(scores_);

      while (true) {
        const bool was_first = visit_.first();
        const bool new_item = visit_.last();
        const int first_value = hidden_.first_key;
        ++step_;
        clear_unseen_values();
        if (new_item) {
          ++item_;
          if (!receive_query()) return finish(first_value, was_first);
        }
        receive_key();

        await_turn();
        start_scores();
        start_output(first_value, was_first);
        pass_turn();

        float output_scale[2];
        if (new_item) close_previous_item(output_scale);
        finish_products<1>(scores_);
        const bool decayed = prepare_scores();

        // The output product ends about halfway through the exponentials; the rest hide the packing.
        softmax_.weigh<0, kOwnKeys / 2>(scores_, score_scale().outer);
        softmax_.settle();
        finish_output(new_item);
        softmax_.weigh<kOwnKeys / 2, kOwnKeys>(scores_, score_scale().outer);
        output_.take(scores_);
        if (new_item) {
          store_output(output_scale);
        } else if (decayed) {
          output_.scale(decay_);
        }
      }
    }

   private:
    TS_DEVICE int warpgroup() const { return warp_ / kWarpgroupWarps; }
    TS_DEVICE int first_row() const { return Own::first_block_row() + warp_ * kWarpRows; }
    TS_DEVICE ScoreScale score_scale() const { return kFp8 ? descaled_ : params_.scores; }

    // Warpgroups take turns at the tensor cores, so that one's softmax falls under the others' products.
    using Turn = NamedBarrier<2 * kWarpgroupSize>;
    TS_DEVICE int place() const { return kOnGrid ? unhoisted(warpgroup()) : warpgroup(); }
    TS_DEVICE void await_turn() const { Turn{1 + place()}.sync(); }
    TS_DEVICE void pass_turn() const { Turn{place() == kConsumers - 1 ? 1 : 2 + place()}.arrive(); }

    TS_DEVICE bool receive_query() {
      if (!feed_.items.receive(item_)) return false;
      if constexpr (kQueryInRegisters) {
        query_.load(feed_.own(item_).heads, warp_ * kWarpRows);
        feed_.items.release_rows(item_);
      }
      if constexpr (kFp8) descale_scores();
      return true;
    }

    // What multiplies masked scores must be positive, so a negative factor goes into Q.
    TS_DEVICE void descale_scores() {
      const WorkItem& item = feed_.items[item_];
      const float factor =
          params_.descales.q.at(item.batch, item.head) * params_.descales.k.at(item.batch, item.kv_head);
      descaled_ = params_.scores;
      if constexpr (Config::kScoreForm == ScoreForm::kScaled) {
        const float outer = fabsf(descaled_.outer * factor);
        descaled_.outer = outer == 0 ? cuda::std::numeric_limits<float>::min() : outer;
        if (!__any_sync(kAllLanes, factor < 0)) return;
        auto* words = reinterpret_cast<uint32_t*>(feed_.own(item_).heads.slabs[0][warp_ * kWarpRows]);
#pragma unroll 1
        for (int row = 0; row < kWarpRows; ++row) words[row * kWarpSize + lane_index()] ^= 0x80808080;
        fence_for_async_readers();
      } else {
        descaled_.inner *= factor;
      }
    }

    TS_DEVICE void receive_key() {
      visit_ = feed_.receive_heads(step_);
      if (visit_.partial())
        hidden_.find(params_.mask, feed_.items[item_], first_row(), visit_, feed_.notes(step_));
    }

    TS_DEVICE void clear_unseen_values() {
      if (!visit_.partial() || !__any_sync(kAllLanes, hidden_.unseen != 0)) return;
      shared_.staging.ring(feed_).wait(step_ - 1, "V");
      clear_unseen_keys<kConsumerWarps>(hidden_, warp_,
                                        [&](int key) { shared_.staging.clear_key(feed_, step_ - 1, key); });
    }

    TS_DEVICE void start_scores() {
      using Input = cuda::std::conditional_t<kFp8, Float8, Element>;
      const auto keys = rows_of(feed_.heads(step_), hidden_.first_key);
      if constexpr (kQueryInRegisters) {
        start_product<Input>(scores_, query_, keys);
      } else {
        start_product<Input>(scores_,
                             rows_of(feed_.own(item_).heads, unhoisted(warpgroup()) * kWarpgroupRows), keys);
      }
    }

    TS_DEVICE void start_output(int first_value, bool starts_item) {
      shared_.staging.ring(feed_).wait(step_ - 1, "V");
      output_.start(shared_.staging.operand(feed_, step_ - 1, first_value), step_ - 1, starts_item);
    }

    TS_DEVICE void finish_output(bool ends_item) {
      output_.finish(step_ - 1, ends_item);
      shared_.staging.ring(feed_).release(step_ - 1);
    }

    // Everything before the exponentials. Returns whether the output so far must decay.
    TS_DEVICE bool prepare_scores() {
      feed_.head_ring.release(step_);
      if (!kQueryInRegisters && visit_.last()) feed_.items.release_rows(item_);
      scores_.for_each(
          [&](float& score, int, int) { score = shaped<Config::kScoreForm>(score, score_scale()); });
      if (visit_.partial()) hidden_.fill(scores_, -kInfinity);
      if constexpr (Config::kMaxima)
        record_maxima<Mask>(scores_, params_, feed_.items[item_], first_row(), visit_);
      return softmax_.rebase(scores_, score_scale().outer, decay_, kFp8 ? kFp8Weights : k16BitWeights);
    }

    TS_DEVICE void close_previous_item(float (&output_scale)[2]) {
      const WorkItem& item = feed_.items[item_ - 1];
      close_rows<Mask>(softmax_, params_, item, first_row(), output_scale);
      if constexpr (kFp8) {
        for (float& scale : output_scale) scale *= params_.descales.v.at(item.batch, item.kv_head);
      }
    }

    TS_DEVICE void store_output(const float (&output_scale)[2]) {
      const WorkItem item = feed_.items[item_ - 1];
      if constexpr (kHasOutboxes) {
        TileOrigin origin = own_origin<Own>(params_, item);
        origin.token += warp_ * kWarpRows;
        Fragment<Element, kValueSize> rows;
        rows.pack(output_.result(output_scale));
        await_departure();
        send_rows(rows, shared_.outboxes[warp_], params_.out_map, origin);
      } else {
        WarpResults<Own>(params_, item, first_row())
            .template store<Element>(output_.result(output_scale), params_.out);
      }
    }

    TS_DEVICE void finish(int first_value, bool starts_item) {
      await_turn();
      start_output(first_value, starts_item);
      if (warpgroup() != kConsumers - 1) pass_turn();
      float output_scale[2];
      close_previous_item(output_scale);
      finish_output(true);
      store_output(output_scale);
      await_departure();
    }

    const Params& params_;
    Shared& shared_;
    Inputs& feed_;
    const int warp_;  // among the consumers

    uint32_t item_ = 0;
    uint32_t step_ = 0;
    Visit visit_;
    typename Own::Hidden hidden_;
    OnlineSoftmax softmax_;
    float decay_[2];
    ScoreScale descaled_;

    Fragment<Element, kHeadSize> query_;
    Accumulator<Config::kWidth> scores_;
    Output output_;
  };
};

template <class Config>
__global__ void __launch_bounds__(Sm90Forward<Config>::kThreads, 1)
    sm90_forward(const __grid_constant__ typename Sm90Forward<Config>::Params params) {
  using Kernel = Sm90Forward<Config>;
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = reinterpret_cast<typename Kernel::Shared&>(memory);

  if (threadIdx.x == 0) {
    shared.feed.init(Kernel::kConsumerWarps, Kernel::Staging::kWarps);
    shared.staging.init(Kernel::kConsumerWarps);
  }
  publish_barriers<Config::kBlocks>();

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Kernel::kProducerRegisters>();
    if (warp < Kernel::Inputs::kWarps) {
      shared.feed.produce(params, warp);
    } else if constexpr (Kernel::kFp8) {
      shared.staging.run(shared.feed, warp - Kernel::Inputs::kWarps);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<Kernel::kConsumerRegisters>();
    typename Kernel::Consumer(params, shared, warp - kWarpgroupWarps).run();
  }
}

}  // namespace tilesieve
