// Attention's forward pass on Hopper, for heads up to 256. docs/attention-kernels.md explains the schedule.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "attention/sm90_feed.cuh"
#include "attention/sm90_results.cuh"
#include "common/sm90_mma.cuh"

namespace tilesieve {

// Config is as the sides take it, and also gives kMaxima.
template <class Config>
struct Sm90Forward {
  using Element = typename Config::Element;
  using Mask = typename Config::Mask;
  using Own = QuerySide<Config>;
  using Params = ForwardParams<typename Mask::Params>;

  static constexpr bool kOnGrid = kIsOnGrid<typename Mask::Params>;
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
  static constexpr bool kQueryInRegisters =
      kConsumers == 2 && Config::kScoreForm == ScoreForm::kScaled && kSize <= 128 && !Config::kMaxima;
  static constexpr bool kHasOutboxes = kSize <= 128;

  // A visit is read under its products, unless it says which of the tile's keys they take.
  static constexpr bool kIsNarrow = Config::kWidth < Own::kOtherRows;
  // At this size a warpgroup's own step is the critical path, and waiting for a turn only lengthens it.
  static constexpr bool kTakesTurns = !kQueryInRegisters || kSize < 128 || kIsNarrow;

  // Weighing on trust saves instructions, but waits for the output product. A third warpgroup fills that
  // pause.
  static constexpr bool kWeighsOnTrust = kConsumers == 3;

  static constexpr int kQueryStages = kQueryInRegisters || kSize > 64 ? 1 : 2;
  static constexpr int kStages = kSize > 64 ? 2 : 4;
  static constexpr FeedShape kFeedShape = {.head_columns = kHeadSize,
                                           .value_columns = kValueSize,
                                           .own_stages = kQueryStages,
                                           .head_stages = kStages,
                                           .value_stages = kStages,
                                           .own_is_free_early = kQueryInRegisters || kQueryStages > 1,
                                           .values_trail = true};
  using Inputs = Feed<Config, kFeedShape>;

  struct NoOutboxes {};
  struct Shared {
    Inputs feed;
    cuda::std::conditional_t<kHasOutboxes, SharedTile<kWarpRows, kValueSize>[kConsumerWarps], NoOutboxes>
        outboxes;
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
      turns().begin();

      feed_.await_heads(step_);
      read_visit();
      turns().await();
      start_scores();
      turns().pass();
      finish_products<0>(scores_);
      prepare_scores();
      softmax_.rebase(scores_, params_.scores.outer, decay_);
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
        feed_.await_heads(step_);
        if constexpr (kIsNarrow) read_visit();

        turns().await();
        start_scores();
        start_output(first_value, accumulate);
        turns().pass();
        if constexpr (!kIsNarrow) read_visit();

        float output_scale[2];
        if (new_item) close_previous_item(output_scale);
        finish_products<1>(scores_);
        const bool decayed = weigh();
        if (new_item) {
          store_output(output_scale);
        } else if (decayed) {
          output_.scale_rows(decay_);
        }
      }
    }

   private:
    TS_DEVICE int warpgroup() const { return warp_ / kWarpgroupWarps; }
    TS_DEVICE int first_row() const { return Own::first_block_row() + warp_ * kWarpRows; }
    TS_DEVICE Turns<kConsumers, kTakesTurns> turns() const {
      return {kOnGrid ? unhoisted(warpgroup()) : warpgroup()};
    }

    TS_DEVICE bool receive_query() {
      if (!feed_.items.receive(item_)) return false;
      if constexpr (kQueryInRegisters) {
        query_.load(feed_.own(item_).heads, warp_ * kWarpRows);
        feed_.items.release_rows(item_);
      }
      return true;
    }

    TS_DEVICE void read_visit() {
      visit_ = feed_.visit(step_);
      if (visit_.partial())
        hidden_.find(params_.mask, feed_.items[item_], first_row(), visit_, feed_.notes(step_));
    }

    TS_DEVICE void clear_unseen_values() {
      if (!visit_.partial() || !__any_sync(kAllLanes, hidden_.unseen != 0)) return;
      feed_.value_ring.wait(step_ - 1, "V");
      clear_unseen_keys<kConsumerWarps>(hidden_, warp_,
                                        [&](int key) { feed_.values(step_ - 1).zero_row(key); });
    }

    TS_DEVICE void start_scores() {
      const auto keys = rows_of(feed_.heads(step_), hidden_.first_key);
      if constexpr (kQueryInRegisters) {
        start_product<Element>(scores_, query_, keys);
      } else {
        start_product<Element>(
            scores_, rows_of(feed_.own(item_).heads, unhoisted(warpgroup()) * kWarpgroupRows), keys);
      }
    }

    TS_DEVICE void start_output(int first_value, bool accumulate) {
      feed_.value_ring.wait(step_ - 1, "V");
      start_product<Element>(output_, weights_, columns_of(feed_.values(step_ - 1), 0, first_value),
                             accumulate);
    }

    TS_DEVICE void finish_output() {
      finish_products<0>(output_);
      feed_.value_ring.release(step_ - 1);
    }

    // Also finishes the output product, and returns whether the output so far must decay.
    TS_DEVICE bool weigh() {
      const float to_logit = params_.scores.outer;
      prepare_scores();
      if constexpr (kWeighsOnTrust) {
        finish_output();
        return softmax_.weigh_on_trust(scores_, to_logit, weights_, decay_);
      } else {
        // The output product ends about halfway through the exponentials; the rest hide the packing.
        const bool decayed = softmax_.rebase(scores_, to_logit, decay_);
        softmax_.weigh<0, kOwnKeys / 2>(scores_, to_logit);
        softmax_.settle();
        finish_output();
        softmax_.weigh<kOwnKeys / 2, kOwnKeys>(scores_, to_logit);
        weights_.pack(scores_);
        return decayed;
      }
    }

    TS_DEVICE void prepare_scores() {
      feed_.head_ring.release(step_);
      if (!kQueryInRegisters && visit_.last()) feed_.items.release_rows(item_);
      scores_.for_each(
          [&](float& score, int, int) { score = shaped<Config::kScoreForm>(score, params_.scores); });
      if (visit_.partial()) hidden_.fill(scores_, -kInfinity);
      if constexpr (Config::kMaxima)
        record_maxima<Mask>(scores_, params_, feed_.items[item_], first_row(), visit_);
    }

    TS_DEVICE void close_previous_item(float (&output_scale)[2]) {
      close_rows<Mask>(softmax_, params_, feed_.items[item_ - 1], first_row(), output_scale);
    }

    TS_DEVICE void store_output(const float (&output_scale)[2]) {
      const WorkItem item = feed_.items[item_ - 1];
      output_.scale_rows(output_scale);
      if constexpr (kHasOutboxes) {
        TileOrigin origin = own_origin<Own>(params_, item);
        origin.token += warp_ * kWarpRows;
        Fragment<Element, kValueSize> rows;
        rows.pack(output_);
        await_departure();
        send_rows(rows, shared_.outboxes[warp_], params_.out_map, origin);
      } else {
        WarpResults<Own>(params_, item, first_row()).template store<Element>(output_, params_.out);
      }
    }

    TS_DEVICE void finish(int first_value, bool accumulate) {
      turns().await();
      start_output(first_value, accumulate);
      turns().pass();
      float output_scale[2];
      close_previous_item(output_scale);
      finish_output();
      store_output(output_scale);
      await_departure();
      turns().end();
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

    Fragment<Element, kHeadSize> query_;
    Accumulator<Config::kWidth> scores_;
    Fragment<Element, Config::kWidth> weights_;
    Accumulator<kValueSize> output_;
  };
};

template <class Config>
__global__ void __launch_bounds__(Sm90Forward<Config>::kThreads, 1)
    sm90_forward(const __grid_constant__ typename Sm90Forward<Config>::Params params) {
  using Kernel = Sm90Forward<Config>;
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = reinterpret_cast<typename Kernel::Shared&>(memory);

  if (threadIdx.x == 0) shared.feed.init(Kernel::kConsumerWarps);
  publish_barriers<Config::kBlocks>();

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Kernel::kProducerRegisters>();
    shared.feed.produce(params, warp);
  } else {
    cutlass::arch::warpgroup_reg_alloc<Kernel::kConsumerRegisters>();
    typename Kernel::Consumer(params, shared, warp - kWarpgroupWarps).run();
  }
}

}  // namespace tilesieve
