// Some of attention's gradients on Hopper, each summed in one warpgroup's registers, and so in a fixed order.
// docs/attention-kernels.md explains the schedule.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "attention/sm90_feed.cuh"
#include "attention/sm90_results.cuh"
#include "attention/sm90_softmax_gradient.cuh"
#include "common/sm90_mma.cuh"

namespace tilesieve {

template <class Config>
struct Sm90Gradient {
  using Element = typename Config::Element;
  using Own = SideOf<Config>;
  using Params = GradientParams<typename Config::Mask::Params>;

  static constexpr int kHeadSize = Config::kHeadSize;
  static constexpr int kValueSize = Config::kValueSize;
  static constexpr int kWidth = Config::kWidth;
  static constexpr bool kSumsHeads = Config::kJob != Job::kDv;  // dS times the others' heads
  static constexpr bool kSumsValues = Config::kJob == Job::kDv || Config::kJob == Job::kDkv;  // P times dO

  static constexpr int kConsumerWarps = Own::kBlockRows / kWarpRows;
  static constexpr int kThreads = kWarpgroupSize + kConsumerWarps * kWarpSize;

  // With registers for S and dP at once, dP runs under the exponentials. Otherwise P is rounded first.
  static constexpr int kSumRegisters = (kSumsHeads * kHeadSize + kSumsValues * kValueSize) / 2;
  static constexpr bool kOverlaps = kSumsHeads && kSumRegisters + kWidth + kSumsValues * kWidth / 4 <= 208;

  static constexpr int kProducerRegisters = kSumRegisters > 128 ? 24 : 40;
  static constexpr int kConsumerRegisters = kSumRegisters > 128 ? 240 : 232;

  static constexpr FeedShape feed_shape() {
    constexpr int kNotesBytes = Own::kHasMasker ? 18 << 10 : 3 << 10;
    constexpr int kHeadBytes = sizeof(SharedTile<8, kHeadSize>) / 8;
    constexpr int kValueBytes = sizeof(SharedTile<8, kValueSize>) / 8;
    constexpr int kOwnBytes = Own::kBlockRows * (kHeadBytes + kSumsHeads * kValueBytes);
    constexpr int kStageBytes = Own::kOtherRows * (kHeadBytes + kValueBytes);
    constexpr int kRoom = kSm90SharedBytes - kNotesBytes;
    const int own_stages = 2 * kOwnBytes + 3 * kStageBytes <= kRoom ? 2 : 1;
    const int stages = lesser((kRoom - own_stages * kOwnBytes) / kStageBytes, Own::kHasMasker ? 2 : 3);
    // Values that are not summed are done with early, so they can make do with one stage.
    return {kHeadSize, kValueSize, kSumsHeads, own_stages, greater(stages, 2), stages, own_stages > 1, false};
  }
  using Shared = Feed<Config, feed_shape()>;
  static_assert(sizeof(Shared) <= kSm90SharedBytes, "the tiles do not fit in shared memory");
  static_assert(feed_shape().value_stages > kSumsValues, "summed values need two stages");

  // A warpgroup that owns 64 rows. The scores of a visit start behind the last product of the one before.
  class Consumer {
   public:
    TS_DEVICE Consumer(const Params& params, Shared& feed, int warp)
        : params_(params), feed_(feed), warp_(warp) {}

    TS_DEVICE void run() {
      turns().begin();
      for (; feed_.items.receive(item_); ++item_) {
        rows_.start(params_, feed_.items[item_], first_row());
        turns().await();
        start_scores();
        while (true) {
          start_sums();
          ++step_;
          if (visit_.last()) break;
          start_scores();
          finish_sums<1>();
        }
        turns().pass();
        finish_sums<0>();
        store();
      }
      turns().end();
    }

   private:
    TS_DEVICE Turns<2> turns() const { return {unhoisted(warp_) / kWarpgroupWarps}; }
    TS_DEVICE int first_row() const { return Own::first_block_row() + warp_ * kWarpRows; }
    TS_DEVICE auto own(const auto& tile) const {
      return rows_of(tile, unhoisted(warp_) / kWarpgroupWarps * kWarpgroupRows);
    }

    TS_DEVICE void start_scores() {
      visit_ = feed_.receive_heads(step_);
      if (visit_.partial())
        rows_.find_hidden(params_, feed_.items[item_], first_row(), visit_, feed_.notes(step_));
      start_product<Element>(scores_, own(feed_.own(item_).heads),
                             rows_of(feed_.heads(step_), rows_.first_other()));
      if (!kOverlaps) turns().pass();  // else dP belongs to the same turn
    }

    TS_DEVICE void start_d_weights(Accumulator<kWidth>& d_weights) {
      feed_.value_ring.wait(step_, "the others' values");
      start_product<Element>(d_weights, own(feed_.own(item_).values),
                             rows_of(feed_.values(step_), rows_.first_other()));
    }

    TS_DEVICE void start_value_sums() {
      if constexpr (kSumsValues)
        start_product<Element>(value_sums_, weights_, columns_of(feed_.values(step_)), !visit_.first());
    }

    TS_DEVICE void weigh() {
      if (visit_.partial()) rows_.hidden.fill(scores_, -kInfinity);
      recompute_weights<Config::kScoreForm>(weights_, scores_, params_.scores, rows_, feed_.notes(step_));
    }

    TS_DEVICE void start_sums() {
      Accumulator<kWidth> d_weights;
      if constexpr (!kSumsHeads) {
        finish_products<0>(scores_);
        weigh();
        feed_.head_ring.release(step_);
        if (visit_.last()) feed_.items.release_rows(item_);
        feed_.value_ring.wait(step_, "the others' values");
        turns().await();
        start_value_sums();
      } else if constexpr (kOverlaps) {
        start_d_weights(d_weights);
        turns().pass();
        finish_products<1>(scores_);
        weigh();
        finish_products<0>(d_weights);
        differentiate(d_weights, scores_);
        turns().await();
        start_value_sums();
        start_head_sums();
      } else {
        finish_products<0>(scores_);
        weigh();
        static_assert(Config::kScoreForm != ScoreForm::kSoftcapped, "no registers are left for the slopes");
        start_d_weights(d_weights);
        start_value_sums();
        finish_products<0>(d_weights, value_sums_, weights_);
        differentiate(d_weights, weights_);
        turns().await();
        start_head_sums();
      }
    }

    TS_DEVICE void differentiate(Accumulator<kWidth>& d_weights, auto& factors) {
      if (!kSumsValues) feed_.value_ring.release(step_);
      if (visit_.last()) feed_.items.release_rows(item_);
      // A key that nobody sees may hold NaN, which a weight of zero does not silence.
      if (visit_.partial() && rows_.meets_unseen_key()) {
        rows_.hidden.fill(d_weights, 0);
        if constexpr (Config::kJob == Job::kDq)
          clear_unseen_keys<kConsumerWarps>(rows_.hidden, warp_,
                                            [&](int key) { feed_.heads(step_).zero_row(key); });
      }
      differentiate_weights(d_scores_, d_weights, factors, rows_, feed_.notes(step_));
    }

    TS_DEVICE void start_head_sums() {
      start_product<Element>(head_sums_, d_scores_, columns_of(feed_.heads(step_), 0, rows_.first_other()),
                             !visit_.first());
    }

    template <int kPending>
    TS_DEVICE void finish_sums() {
      finish_products<kPending>();
      if constexpr (kSumsHeads) {
        pin(head_sums_);
        feed_.head_ring.release(step_ - 1);
      }
      if constexpr (kSumsValues) {
        pin(value_sums_);
        feed_.value_ring.release(step_ - 1);
      }
    }

    TS_DEVICE void store() {
      const WarpResults<Own> results(params_, feed_.items[item_], first_row());
      if constexpr (kSumsHeads) {
        head_sums_.scale_rows({params_.scale, params_.scale});
        results.template store_gradient<Element>(head_sums_, params_.d_heads);
      }
      if constexpr (kSumsValues) results.template store_gradient<Element>(value_sums_, params_.d_values);
    }

    const Params& params_;
    Shared& feed_;
    const int warp_;  // among the consumers

    uint32_t item_ = 0;
    uint32_t step_ = 0;
    Visit visit_;
    typename Own::Rows rows_;

    Accumulator<kWidth> scores_;
    Fragment<Element, kWidth> weights_;
    Fragment<Element, kWidth> d_scores_;
    Accumulator<kHeadSize> head_sums_;
    Accumulator<kValueSize> value_sums_;
  };
};

template <class Config>
__global__ void __launch_bounds__(Sm90Gradient<Config>::kThreads, 1)
    sm90_gradient(const __grid_constant__ typename Sm90Gradient<Config>::Params params) {
  using Kernel = Sm90Gradient<Config>;
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& feed = reinterpret_cast<typename Kernel::Shared&>(memory);

  if (threadIdx.x == 0) feed.init(Kernel::kConsumerWarps);
  publish_barriers();

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Kernel::kProducerRegisters>();
    feed.produce(params, warp);
  } else {
    cutlass::arch::warpgroup_reg_alloc<Kernel::kConsumerRegisters>();
    typename Kernel::Consumer(params, feed, warp - kWarpgroupWarps).run();
  }
}

}  // namespace tilesieve
