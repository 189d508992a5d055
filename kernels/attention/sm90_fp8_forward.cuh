// Attention's forward pass on Hopper over e4m3 inputs. docs/attention-kernels.md explains the schedule.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "attention/sm90_feed.cuh"
#include "attention/sm90_results.cuh"
#include "attention/sm90_transposer.cuh"
#include "common/sm90_mma.cuh"

namespace tilesieve {

// Config's Element is the output's type.
template <class Config>
struct Sm90Fp8Forward {
  using Mask = typename Config::Mask;
  using Own = QuerySide<Config>;
  using Params = ForwardParams<typename Mask::Params>;

  static constexpr int kKeys = Config::kWidth;
  static constexpr int kValueSize = Config::kValueSize;
  static constexpr int kConsumerWarps = Own::kBlockRows / kWarpRows;
  static constexpr int kConsumerThreads = kConsumerWarps * kWarpSize;
  static constexpr int kThreads = kWarpgroupSize + kConsumerThreads;
  static constexpr int kProducerRegisters = 40;
  static constexpr int kConsumerRegisters = 232;
  static constexpr int kHalf = kKeys / 2;
  static constexpr int kEarlyWords = 2;
  enum Half { kFront, kBack };
  static constexpr int kRegisterChunks = lesser(8, kValueSize / 8);

  // The reference leaves a row's largest weight at 2^6. Four of those are within e4m3's range, and it keeps
  // weights down to 2^-15 of them.
  static constexpr float kTopLogit = 6;
  static constexpr float kLargestWeight = 448;
  // An e4m3 product drops whatever is 2^-13 of the sum so far, which is all of a key's share after some
  // thousands. So its sums start afresh after this many visits, and are added up in float32.
  static constexpr int kVisitsPerSum = 4;

  static constexpr FeedShape kFeedShape = {.head_columns = Config::kHeadSize / 2,
                                           .value_columns = kValueSize / 2,
                                           .own_stages = 1,
                                           .head_stages = 4,
                                           .value_stages = 2,
                                           .own_is_free_early = true};
  using Inputs = Feed<Config, kFeedShape>;
  static constexpr int kTransposerWarps = kWarpgroupWarps - Inputs::kWarps;

  struct Shared {
    Inputs feed;
    Transposer<kValueSize, 4, kTransposerWarps> transposer;
    float4 totals[greater(kValueSize / 8 - kRegisterChunks, 1)][kConsumerThreads];
  };
  static_assert(sizeof(Shared) <= kSm90SharedBytes, "the tiles do not fit in shared memory");

  // A warpgroup that owns 64 query rows. Its softmax takes longer than its products, so it does all its
  // waiting while those run, and then nothing but one unbroken run of exponentials.
  class Consumer {
   public:
    TS_DEVICE Consumer(const Params& params, Shared& shared, int warp)
        : params_(params), shared_(shared), feed_(shared.feed), warp_(warp) {}

    TS_DEVICE void run() {
      for (; feed_.items.receive(item_); ++item_) {
        start_item();
        while (weigh_back()) weigh_front();
        finish_item();
      }
    }

   private:
    TS_DEVICE int first_row() const { return Own::first_block_row() + warp_ * kWarpRows; }
    TS_DEVICE const WorkItem& item() const { return feed_.items[item_]; }

    // What multiplies masked scores must be positive, so a negative factor goes into Q.
    TS_DEVICE void start_item() {
      const Descales& descales = params_.descales;
      const float factor =
          descales.q.at(item().batch, item().head) * descales.k.at(item().batch, item().kv_head);
      query_.load(feed_.own(item_).heads, warp_ * kWarpRows);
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
      summed_visits_ = 0;
      has_totals_ = false;

      visit_ = feed_.receive_heads(step_);
      start_scores(kFront, step_);
      start_scores(kBack, step_);
      find_hidden(visit_, step_);
      next_ = feed_.receive_heads(next_step());
      shared_.transposer.ring.wait(step_, "V");
      clear_unseen_values();
      finish_products<0>(scores_[kFront], scores_[kBack]);
      prepare(kFront, visit_);
      prepare(kBack, visit_);
      refit(kFront);
      finish_half(kFront);
    }

    TS_DEVICE void weigh_front() {
      start_scores(kBack, step_);
      start_output(kBack, step_ - 1);
      next_ = feed_.receive_heads(next_step());
      feed_.head_ring.release(step_ - 1);
      const bool fits = try_weights(kFront);
      if (!__all_sync(kAllLanes, fits & is_plain(visit_) & summed_visits_ < kVisitsPerSum)) {
        finish_products<0>(output_, scores_[kBack]);
        if (!__all_sync(kAllLanes, fits)) refit(kFront);
        clear_unseen_values();
        prepare(kBack, visit_);
        if (summed_visits_ == kVisitsPerSum) set_output_aside();
      }
      finish_half(kFront);
    }

    // Returns whether the item has another visit.
    TS_DEVICE bool weigh_back() {
      start_scores(kFront, next_step());
      start_output(kFront, step_);
      shared_.transposer.ring.wait(next_step(), "V");
      shared_.transposer.ring.release(step_ - 1, !visit_.first());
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

    TS_DEVICE void finish_half(int half) {
      finish_products<0>(output_, scores_[1 - half]);
      for (int row = 0; row < 2; ++row) softmax_.count(sums_[row], row);
    }

    TS_DEVICE void start_scores(int half, uint32_t step) {
      start_product<Float8>(scores_[half], query_, rows_of(feed_.heads(step), half * kHalf));
    }

    TS_DEVICE void start_output(int half, uint32_t step) {
      const auto values = rows_of(shared_.transposer.values(step)).from_block(half * kHalf / 32);
      start_product<Float8>(output_, weights_[half], values, half == kBack || summed_visits_++ > 0);
    }

    TS_DEVICE uint32_t next_step() const { return step_ + !visit_.last(); }

    TS_DEVICE void clear_unseen_values() {
      if (visit_.partial() && __any_sync(kAllLanes, hidden_.unseen != 0))
        clear_unseen_keys<kConsumerWarps>(hidden_, warp_,
                                          [&](int key) { shared_.transposer.clear_key(step_, key); });
    }

    TS_DEVICE void find_hidden(Visit visit, uint32_t step) {
      if (visit.partial()) hidden_.find(params_.mask, item(), first_row(), visit, feed_.notes(step));
    }

    TS_DEVICE static bool is_plain(Visit visit) { return Config::kScoreForm == ScoreForm::kScaled && !visit.partial(); }

    TS_DEVICE void prepare(int half, Visit visit) {
      scores_[half].for_each([&](float& score, int, int) { score = shaped<Config::kScoreForm>(score, scale_); });
      if (visit.partial()) hidden_.fill(scores_[half], -kInfinity, half);
    }

    TS_DEVICE void refit(int half) {
      float decay[2];
      softmax_.raise_reference(scores_[half], scale_.outer, kTopLogit, decay);
      output_.scale_rows(decay);
      for (int row = 0; row < 2; ++row) totals_decay_[row] *= decay[row];
      try_weights(half, false);
    }

    // Returns whether all are within range. A word of the product holds four weights of one row.
    TS_DEVICE bool try_weights(int half, bool follow = true) {
      int largest = 0;  // positive floats order as integers do
#pragma unroll
      for (int word = 0; word < kHalf / 8; ++word) {
        const int row = word % 2;
        if (follow && word == kEarlyWords) softmax_.follow_products();
        const auto weight = [&](int i) {
          return softmax_.weight(scores_[half](row, word / 2 * 4 + i), row, scale_.outer);
        };
        const float4 four = {weight(0), weight(1), weight(2), weight(3)};
        const float sum = (four.x + four.y) + (four.z + four.w);
        weights_[half].blocks[word / 4][word % 4] = pack_e4m3(four);
        sums_[row] = word < 2 ? sum : sums_[row] + sum;
        largest = max(largest, __float_as_int(sum));
      }
      return largest <= __float_as_int(kLargestWeight);
    }

    TS_DEVICE float4& total(int chunk) { return chunk < kRegisterChunks ? totals_[chunk] : shared_.totals[chunk - kRegisterChunks][threadIdx.x - kWarpgroupSize]; }

    TS_DEVICE float4& sums(int chunk) { return reinterpret_cast<float4*>(output_.values)[chunk]; }
    TS_DEVICE float4 with_total(int chunk) {
      const float4 old = total(chunk);
      const float* sums = output_.values + 4 * chunk;
      return {fmaf(old.x, totals_decay_[0], sums[0]), fmaf(old.y, totals_decay_[0], sums[1]),
              fmaf(old.z, totals_decay_[1], sums[2]), fmaf(old.w, totals_decay_[1], sums[3])};
    }

    TS_DEVICE void set_output_aside() {
      if (has_totals_) {
#pragma unroll
        for (int chunk = kValueSize / 8 - 1; chunk >= 0; --chunk) total(chunk) = with_total(chunk);
      } else {
#pragma unroll
        for (int chunk = 0; chunk < kValueSize / 8; ++chunk) total(chunk) = sums(chunk);
      }
      totals_decay_[0] = totals_decay_[1] = 1;
      summed_visits_ = 0;
      has_totals_ = true;
    }

    TS_DEVICE void finish_item() {
      finish_half(kBack);
      start_output(kBack, step_);
      feed_.head_ring.release(step_++);
      const float descale = params_.descales.v.at(item().batch, item().kv_head);
      float output_scale[2];
      close_rows<Mask>(softmax_, params_, item(), first_row(), output_scale);
      finish_products<0>(output_);
      shared_.transposer.ring.release(step_ - 1);
      if (has_totals_) {
#pragma unroll
        for (int chunk = 0; chunk < kValueSize / 8; ++chunk) sums(chunk) = with_total(chunk);
      }
      output_.scale_rows({output_scale[0] * descale, output_scale[1] * descale});
      WarpResults<Own>(params_, item(), first_row())
          .template store<typename Config::Element>(output_, params_.out);
    }

    const Params& params_;
    Shared& shared_;
    Inputs& feed_;
    const int warp_;  // among the consumers

    uint32_t item_ = 0;
    uint32_t step_ = 0;
    Visit visit_;
    Visit next_;
    float sums_[2];
    float4 totals_[greater(kRegisterChunks, 1)];
    typename Own::Hidden hidden_;
    ScoreScale scale_;
    OnlineSoftmax softmax_;
    int summed_visits_;  // in `output_`
    bool has_totals_;
    float totals_decay_[2] = {};  // since they were stored

    Fragment<Float8, Config::kHeadSize / 2> query_;
    Accumulator<kHalf> scores_[2];
    Fragment<Float8, kHalf / 2> weights_[2];
    Accumulator<kValueSize> output_;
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
    shared.transposer.init(Kernel::kConsumerWarps);
  }
  publish_barriers<Config::kBlocks>();

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Kernel::kProducerRegisters>();
    if (warp < Kernel::Inputs::kWarps) {
      shared.feed.produce(params, warp);
    } else {
      shared.transposer.run(shared.feed, warp - Kernel::Inputs::kWarps);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<Kernel::kConsumerRegisters>();
    typename Kernel::Consumer(params, shared, warp - kWarpgroupWarps).run();
  }
}

}  // namespace tilesieve
