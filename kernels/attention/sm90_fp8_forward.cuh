// Attention's forward pass on Hopper over e4m3 inputs. docs/attention-kernels.md explains the schedule.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "attention/sm90_feed.cuh"
#include "attention/sm90_results.cuh"
#include "attention/sm90_totals.cuh"
#include "attention/sm90_transposer.cuh"
#include "common/sm90_mma.cuh"

namespace tilesieve {

// Config's Element is the output's type.
template <class Config>
struct Sm90Fp8Forward {
  using Mask = typename Config::Mask;
  using Own = QuerySide<Config>;
  using Params = ForwardParams<typename Mask::Params>;

  static constexpr int kHalfKeys = kTransposedKeys / 2;
  static constexpr int kValueSize = Config::kValueSize;
  static constexpr int kConsumerWarps = Own::kBlockRows / kWarpRows;
  static constexpr int kConsumerThreads = kConsumerWarps * kWarpSize;
  static constexpr int kThreads = kWarpgroupSize + kConsumerThreads;
  static constexpr int kProducerRegisters = 40;
  static constexpr int kConsumerRegisters = 232;

  // The reference leaves a row's largest weight at 2^6. Four of those are within e4m3's range, and it keeps
  // weights down to 2^-15 of them.
  static constexpr float kTopLogit = 6;
  static constexpr float kLargestWeight = 448;
  static constexpr int kVisitsPerSum = 4;

  // Pairs of blocks take the long calls, whose V an earlier launch transposes.
  static constexpr bool kTransposes = Config::kBlocks == 1;
  static constexpr FeedShape kFeedShape = {.head_columns = Config::kHeadSize / 2,
                                           .value_columns = (kTransposes ? kValueSize : kTransposedKeys) / 2,
                                           .own_stages = 1,
                                           .head_stages = 4,
                                           .value_stages = kTransposes ? 2 : 4,
                                           .own_is_free_early = true};
  using Inputs = Feed<Config, kFeedShape>;
  using OutputTotals = Totals<kValueSize, kConsumerThreads>;
  static constexpr int kTransposerWarps = kTransposes ? kWarpgroupWarps - Inputs::kWarps : 0;
  using TileTransposer = Transposer<kValueSize, Own::kHasMasker ? 3 : 4, kTransposerWarps>;

  struct Shared {
    Inputs feed;
    cuda::std::conditional_t<kTransposes, TileTransposer, char> transposer;
    typename OutputTotals::Overflow totals;

    TS_DEVICE auto& value_source() {
      if constexpr (kTransposes) {
        return transposer;
      } else {
        return feed;
      }
    }
  };
  static_assert(sizeof(Shared) <= kSm90SharedBytes, "the tiles do not fit in shared memory");

  // A warpgroup that owns 64 query rows. It weighs one half of a tile's keys while the tensor cores work for
  // the other, and keeps all that is unusual behind one branch for each half.
  class Consumer {
   public:
    TS_DEVICE Consumer(const Params& params, Shared& shared)
        : params_(params), shared_(shared), feed_(shared.feed), totals_(shared.totals) {}

    TS_DEVICE void run() {
      for (; feed_.items.receive(item_); ++item_) {
        load_queries();
        weigh_first_front();
        while (weigh_back()) weigh_front();
        finish_item();
      }
    }

   private:
    enum Half { kFront, kBack };

    TS_DEVICE static int warp() { return threadIdx.x / kWarpSize - kWarpgroupWarps; }  // among the consumers
    TS_DEVICE static int first_row() { return Own::first_block_row() + warp() * kWarpRows; }
    TS_DEVICE const WorkItem& item() const { return feed_.items[item_]; }
    TS_DEVICE auto& value_ring() const { return shared_.value_source().value_ring; }

    // The last visit stands in for its own successor, since idle products cost less than a branch.
    TS_DEVICE uint32_t next_step() const { return step_ + !visit_.last(); }

    // What multiplies masked scores must be positive, so a negative factor goes into Q.
    TS_DEVICE void load_queries() {
      const Descales& descales = params_.descales;
      const float factor =
          descales.q.at(item().batch, item().head) * descales.k.at(item().batch, item().kv_head);
      query_.load(feed_.own(item_).heads, warp() * kWarpRows);
      feed_.items.release_rows(item_);
      scale_ = params_.scores;
      if constexpr (Config::kScoreForm == ScoreForm::kScaled) {
        const float outer = fabsf(scale_.outer * factor);
        scale_.outer = outer == 0 ? cuda::std::numeric_limits<float>::min() : outer;
#pragma unroll
        for (int i = 0; i < 4 * query_.kBlocks; ++i)
          query_.blocks[i / 4][i % 4] ^= factor < 0 ? 0x80808080 : 0;
      } else {
        scale_.inner *= factor;
      }
    }

    TS_DEVICE void weigh_first_front() {
      summed_visits_ = 0;
      totals_.clear();
      visit_ = feed_.receive_heads(step_);
      hand_over(query_, scores_[kFront], scores_[kBack]);
      issue_scores(kFront, step_);
      issue_scores(kBack, step_);
      find_hidden(visit_, step_);
      next_ = feed_.receive_heads(next_step());
      value_ring().wait(step_, "V");
      clear_unseen_values();
      finish_products<0>(scores_[kFront], scores_[kBack]);
      prepare(kFront, visit_);
      prepare(kBack, visit_);
      refit(kFront);
      finish_half(kFront);
    }

    TS_DEVICE void weigh_front() {
      feed_.head_ring.release(step_ - 1);
      start_products(kBack, step_, step_ - 1);
      next_ = feed_.receive_heads(next_step());
      const bool fits = try_weights(kFront);
      if (!__all_sync(kAllLanes, fits & is_plain(visit_) & summed_visits_ < kVisitsPerSum)) {
        finish_products<0>(output_, scores_[kBack]);
        if (!__all_sync(kAllLanes, fits)) refit(kFront);
        clear_unseen_values();
        prepare(kBack, visit_);
        if (summed_visits_ == kVisitsPerSum) {
          totals_.add(output_);
          summed_visits_ = 0;
        }
      }
      finish_half(kFront);
    }

    // Moves on to the item's next visit, or returns false.
    TS_DEVICE bool weigh_back() {
      value_ring().release(step_ - 1, !visit_.first());
      start_products(kFront, next_step(), step_);
      value_ring().wait(next_step(), "V");
      const bool fits = try_weights(kBack);
      if (!__all_sync(kAllLanes, fits & !visit_.last() & is_plain(next_))) {
        finish_products<0>(output_, scores_[kFront]);
        if (!__all_sync(kAllLanes, fits)) refit(kBack);
        if (visit_.last()) return false;
        find_hidden(next_, step_ + 1);
        prepare(kFront, next_);
      }
      finish_half(kBack);
      visit_ = next_;
      ++step_;
      return true;
    }

    TS_DEVICE void finish_half(Half half) {
      finish_products<0>(output_, scores_[1 - half]);
      for (int row = 0; row < 2; ++row) softmax_.count(weight_sums_[row], row);
    }

    TS_DEVICE void finish_item() {
      finish_half(kBack);
      hand_over(weights_[kBack], output_);
      issue_output(kBack, step_);
      feed_.head_ring.release(step_);
      const float descale = params_.descales.v.at(item().batch, item().kv_head);
      float output_scale[2];
      close_rows<Mask>(softmax_, params_, item(), first_row(), output_scale);
      finish_products<0>(output_);
      value_ring().release(step_++);
      totals_.add_to(output_);
      output_.scale_rows({output_scale[0] * descale, output_scale[1] * descale});
      WarpResults<Own>(params_, item(), first_row())
          .template store<typename Config::Element>(output_, params_.out);
    }

    TS_DEVICE void start_products(Half half, uint32_t key_step, uint32_t value_step) {
      hand_over(query_, scores_[half], weights_[half], output_);
      issue_scores(half, key_step);
      issue_output(half, value_step);
    }

    TS_DEVICE void issue_scores(Half half, uint32_t step) {
      issue_product<Float8>(scores_[half], query_, rows_of(feed_.heads(step), half * kHalfKeys));
    }

    TS_DEVICE void issue_output(Half half, uint32_t step) {
      const auto values = rows_of(shared_.value_source().values(step));
      issue_product<Float8>(output_, weights_[half], values.from_block(half * weights_[half].kBlocks),
                            half == kBack || summed_visits_++ > 0);
    }

    TS_DEVICE void find_hidden(Visit visit, uint32_t step) {
      if (visit.partial()) hidden_.find(params_.mask, item(), first_row(), visit, feed_.notes(step));
    }

    // The masks of pairs leave no key unseen.
    TS_DEVICE void clear_unseen_values() {
      if constexpr (kTransposes) {
        if (!visit_.partial() || !__any_sync(kAllLanes, hidden_.unseen != 0)) return;
        auto& values = shared_.transposer.values(step_);
        clear_unseen_keys<kConsumerWarps>(hidden_, warp(), [&](int key) { values.clear_key(key); });
      }
    }

    // Whether `prepare` has nothing to do.
    TS_DEVICE static bool is_plain(Visit visit) {
      return Config::kScoreForm == ScoreForm::kScaled && !visit.partial();
    }

    TS_DEVICE void prepare(Half half, Visit visit) {
      auto& scores = scores_[half];
      scores.for_each([&](float& score, int, int) { score = shaped<Config::kScoreForm>(score, scale_); });
      if (visit.partial()) hidden_.fill(scores, -kInfinity, half);
    }

    // The reference nearly always still fits, so the weights come first, and this returns whether it did. A
    // word of the product holds four weights of one row.
    TS_DEVICE bool try_weights(Half half) {
      int largest = 0;  // positive floats order as integers do
#pragma unroll
      for (int word = 0; word < kHalfKeys / 8; ++word) {
        const int row = word % 2;
        const auto weight = [&](int i) {
          return softmax_.weight(scores_[half](row, word / 2 * 4 + i), row, scale_.outer);
        };
        const float4 four = {weight(0), weight(1), weight(2), weight(3)};
        const float sum = (four.x + four.y) + (four.z + four.w);
        weights_[half].blocks[word / 4][word % 4] = pack_e4m3(four);
        weight_sums_[row] = word < 2 ? sum : weight_sums_[row] + sum;
        largest = max(largest, __float_as_int(sum));
      }
      return largest <= __float_as_int(kLargestWeight);
    }

    TS_DEVICE void refit(Half half) {
      float decay[2];
      softmax_.raise_reference(scores_[half], scale_.outer, kTopLogit, decay);
      output_.scale_rows(decay);
      totals_.scale_rows(decay);
      try_weights(half);
    }

    const Params& params_;
    Shared& shared_;
    Inputs& feed_;

    uint32_t item_ = 0;
    uint32_t step_ = 0;
    Visit visit_;
    Visit next_;
    typename Own::Hidden hidden_;
    ScoreScale scale_;
    OnlineSoftmax softmax_;
    float weight_sums_[2];  // of the latest half
    int summed_visits_;     // in `output_`

    Fragment<Float8, Config::kHeadSize / 2> query_;
    Accumulator<kHalfKeys> scores_[2];
    Fragment<Float8, kHalfKeys / 2> weights_[2];
    Accumulator<kValueSize> output_;
    OutputTotals totals_;
  };
};

template <class Config>
__global__ void __launch_bounds__(Sm90Fp8Forward<Config>::kThreads, 1)
    sm90_fp8_forward(const __grid_constant__ typename Sm90Fp8Forward<Config>::Params params) {
  using Kernel = Sm90Fp8Forward<Config>;
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = reinterpret_cast<typename Kernel::Shared&>(memory);

  if (threadIdx.x == 0) {
    shared.feed.init(Kernel::kConsumerWarps, Kernel::kTransposerWarps);
    if constexpr (Kernel::kTransposes) shared.transposer.init(Kernel::kConsumerWarps);
  }
  publish_barriers<Config::kBlocks>();

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Kernel::kProducerRegisters>();
    if (warp < Kernel::Inputs::kWarps) {
      shared.feed.produce(params, warp);
    } else if constexpr (Kernel::kTransposes) {
      shared.transposer.run(shared.feed, warp - Kernel::Inputs::kWarps);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<Kernel::kConsumerRegisters>();
    typename Kernel::Consumer(params, shared).run();
  }
}

}  // namespace tilesieve
