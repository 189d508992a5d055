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
  static constexpr int kProducerRegisters = 72;
  static constexpr int kConsumerRegisters = 216;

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
                                           .head_stages = 3,
                                           .value_stages = 2,
                                           .own_is_free_early = true};
  using Inputs = Feed<Config, kFeedShape>;
  static constexpr int kTransposerWarps = kWarpgroupWarps - Inputs::kWarps;

  struct Shared {
    Inputs feed;
    Transposer<kValueSize, Own::kHasMasker ? 2 : 3, kTransposerWarps> transposer;
    float4 totals[kValueSize / 8][kConsumerThreads];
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
        Visit next = feed_.receive_heads(step_);
        start_scores(step_);
        while (true) {
          visit_ = next;
          if (visit_.partial()) hidden_.find(params_.mask, item(), first_row(), visit_, feed_.notes(step_));
          if (!visit_.last()) next = feed_.receive_heads(step_ + 1);
          finish_products<0>(scores_, output_);
          feed_.head_ring.release(step_);
          if (!visit_.first()) shared_.transposer.ring.release(step_ - 1);
          if (summed_visits_ == kVisitsPerSum) set_output_aside();
          weigh();
          if (visit_.last()) break;
          start_scores(step_ + 1);
          start_output();
        }
        start_output();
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
    }

    TS_DEVICE void start_scores(uint32_t step) {
      start_product<Float8>(scores_, query_, rows_of(feed_.heads(step)));
    }

    TS_DEVICE void start_output() {
      shared_.transposer.ring.wait(step_, "V");
      if (visit_.partial() && __any_sync(kAllLanes, hidden_.unseen != 0))
        clear_unseen_keys<kConsumerWarps>(hidden_, warp_,
                                          [&](int key) { shared_.transposer.clear_key(step_, key); });
      start_product<Float8>(output_, weights_, rows_of(shared_.transposer.values(step_++)),
                            summed_visits_++ > 0);
    }

    // The reference nearly always still fits, so the weights come first and the question after.
    TS_DEVICE void weigh() {
      scores_.for_each([&](float& score, int, int) { score = shaped<Config::kScoreForm>(score, scale_); });
      if (visit_.partial()) hidden_.fill(scores_, -kInfinity);
      float sums[2];
      for (bool outgrown = visit_.first();; outgrown = true) {
        if (outgrown) {
          float decay[2];
          softmax_.raise_reference(scores_, scale_.outer, kTopLogit, decay);
          output_.scale_rows(decay);
          for (int row = 0; row < 2; ++row) totals_decay_[row] *= decay[row];
        }
        if (try_weights(sums) || outgrown) break;
      }
      for (int row = 0; row < 2; ++row) softmax_.count(sums[row], row);
    }

    // Returns whether all are within range. A word of the product holds four weights of one row.
    TS_DEVICE bool try_weights(float (&sums)[2]) {
      int largest = 0;  // positive floats order as integers do
#pragma unroll
      for (int word = 0; word < kKeys / 8; ++word) {
        const int row = word % 2;
        const auto weight = [&](int i) {
          return softmax_.weight(scores_(row, word / 2 * 4 + i), row, scale_.outer);
        };
        const float4 four = {weight(0), weight(1), weight(2), weight(3)};
        const float sum = (four.x + four.y) + (four.z + four.w);
        weights_.blocks[word / 4][word % 4] = pack_e4m3(four);
        sums[row] = word < 2 ? sum : sums[row] + sum;
        largest = max(largest, __float_as_int(sum));
      }
      return !__any_sync(kAllLanes, largest > __float_as_int(kLargestWeight));
    }

    TS_DEVICE float4& total(int chunk) const { return shared_.totals[chunk][threadIdx.x - kWarpgroupSize]; }

    TS_DEVICE void add_totals() {
      if (!has_totals_) return;
#pragma unroll
      for (int chunk = 0; chunk < kValueSize / 8; ++chunk) {
        const auto [a, b, c, d] = total(chunk);
        float* sums = output_.values + 4 * chunk;
        sums[0] += a * totals_decay_[0];
        sums[1] += b * totals_decay_[0];
        sums[2] += c * totals_decay_[1];
        sums[3] += d * totals_decay_[1];
      }
    }

    TS_DEVICE void set_output_aside() {
      add_totals();
#pragma unroll
      for (int chunk = 0; chunk < kValueSize / 8; ++chunk) {
        const float* sums = output_.values + 4 * chunk;
        total(chunk) = {sums[0], sums[1], sums[2], sums[3]};
      }
      totals_decay_[0] = totals_decay_[1] = 1;
      summed_visits_ = 0;
      has_totals_ = true;
    }

    TS_DEVICE void finish_item() {
      const float descale = params_.descales.v.at(item().batch, item().kv_head);
      float output_scale[2];
      close_rows<Mask>(softmax_, params_, item(), first_row(), output_scale);
      finish_products<0>(output_);
      shared_.transposer.ring.release(step_ - 1);
      add_totals();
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
    typename Own::Hidden hidden_;
    ScoreScale scale_;
    OnlineSoftmax softmax_;
    int summed_visits_;  // in `output_`
    bool has_totals_;
    float totals_decay_[2] = {};  // since they were stored

    Fragment<Float8, Config::kHeadSize / 2> query_;
    Accumulator<kKeys> scores_;
    Fragment<Float8, kKeys / 2> weights_;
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
