// The running softmax of a thread's two query rows.
#pragma once

#include "attention/score_form.h"
#include "common/accumulator.cuh"
#include "common/numbers.cuh"

namespace tilesieve {

// What ScoreScale::outer multiplies to give a base-2 logit. The hardware's tanh is good for 16 bits only.
template <ScoreForm kForm, class Element = Float16>
TS_DEVICE float shaped(float score, ScoreScale scale) {
  if constexpr (kForm == ScoreForm::kScaled) return score;
  if constexpr (kForm == ScoreForm::kPrescaled) return score * scale.inner;
  return sizeof(Element) == 2 ? fast_tanh(score * scale.inner) : tanhf(score * scale.inner);
}

// Weights are 2^(logit - reference). The reference need not be the maximum: any value serves that keeps the
// weights in range. So it moves only when a logit outgrows it by kSlack, and most tiles skip both the
// exchange among lanes and the rescaling of the output.
class OnlineSoftmax {
 public:
  struct Row {
    float output_scale;
    float lse;
  };

  // Makes the reference fit these scores. If it returns true, earlier weights are to be multiplied by
  // `decay`.
  template <int kColumns>
  TS_DEVICE bool rebase(Accumulator<kColumns>& scores, float to_logit, float (&decay)[2]) {
    const float growth =
        fmaxf(ceiling(scores, 0) * to_logit - reference_[0], ceiling(scores, 1) * to_logit - reference_[1]);
    if (!__any_sync(kAllLanes, growth > kSlack)) return false;
    raise_reference(scores, to_logit, 0, decay);
    return true;
  }

  // So that no weight of these scores exceeds 2^top_logit.
  template <int kColumns>
  TS_DEVICE void raise_reference(Accumulator<kColumns>& scores, float to_logit, float top_logit,
                                 float (&decay)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float top[2] = {scores(row, 0), scores(row, 1)};
#pragma unroll
      for (int column = 2; column < scores.kOwnColumns; ++column) {
        top[column % 2] = fmaxf(top[column % 2], scores(row, column));
      }
      const float reference =
          fmaxf(reference_[row], lane_max<4>(fmaxf(top[0], top[1])) * to_logit - top_logit);
      decay[row] = fast_exp2(reference_[row] - reference);
      reference_[row] = reference;
      sum_[row] *= decay[row];
    }
  }

  TS_DEVICE float weight(float score, int row, float to_logit) const {
    return fast_exp2(fmaf(score, to_logit, -reference_[row]));
  }
  TS_DEVICE void count(float weights, int row) { sum_[row] += weights; }

  // Turns the scores in some of this thread's columns into weights.
  template <int kBegin, int kEnd, int kColumns>
  TS_DEVICE void weigh(Accumulator<kColumns>& scores, float to_logit) {
    scores.for_each([&](float& score, int row, int column) {
      if (column < kBegin || column >= kEnd) return;
      score = weight(score, row, to_logit);
      count(score, row);
    });
  }

  // Packs all the weights, and returns as `rebase` does. The reference nearly always still fits, and their
  // sums tell whether it did, so this looks for no maximum unless it must start over.
  template <int kColumns>
  TS_DEVICE bool weigh_on_trust(Accumulator<kColumns>& scores, float to_logit, auto& weights,
                                float (&decay)[2]) {
    float sums[2];
    const auto fits = [&] {
#pragma unroll
      for (int word = 0; word < kColumns / 4; ++word) {
        const int row = word % 2;
        const auto at = [&](int i) { return weight(scores(row, word / 2 * 2 + i), row, to_logit); };
        const float2 pair = {at(0), at(1)};
        weights.set(word, pair);
        sums[row] = word < 2 ? pair.x + pair.y : sums[row] + pair.x + pair.y;
      }
      return fmaxf(sums[0], sums[1]) <= kLargestSum;
    };
    const bool has_references = __all_sync(kAllLanes, fminf(reference_[0], reference_[1]) > kLowest);
    const bool starts_over = !has_references || !__all_sync(kAllLanes, fits());
    if (starts_over) {
      raise_reference(scores, to_logit, 0, decay);
      fits();
    }
    for (int row = 0; row < 2; ++row) count(sums[row], row);
    return starts_over;
  }

  // Keeps what follows behind all the exponentials. The assembler would otherwise hoist a wait for the tensor
  // cores above them, and only a branch on their sum, which is never taken, stops it.
  TS_DEVICE void settle() const {
    if (sum_[0] + sum_[1] < 0) __trap();
  }

  // `sink` is a base-2 logit, or -infinity.
  TS_DEVICE Row finish(int row, float sink) const {
    const float reference = fmaxf(reference_[row], sink);
    const float decay = fast_exp2(reference_[row] - reference);
    const float sum = lane_sum<4>(sum_[row]) * decay + fast_exp2(sink - reference);
    return {sum == 0 ? 0 : decay * fast_reciprocal(sum), (reference + fast_log2(sum)) * kLn2};
  }

 private:
  static constexpr float kSlack = 8;          // weights up to 256 are far from float16's limit
  static constexpr float kLargestSum = 8192;  // of a thread's weights in one row, likewise
  static constexpr float kLowest = -3e38F;    // finite, so that a hidden score less the reference is no NaN

  // The largest of a row's scores, or 0 if that is larger. Positive floats order as integers do, and Hopper
  // has a three-way maximum for those.
  template <int kColumns>
  TS_DEVICE static float ceiling(Accumulator<kColumns>& scores, int row) {
    int top[2] = {0, 0};
#pragma unroll
    for (int pair = 0; pair < scores.kOwnColumns / 2; ++pair) {
      top[pair % 2] = __vimax3_s32(top[pair % 2], __float_as_int(scores(row, 2 * pair)),
                                   __float_as_int(scores(row, 2 * pair + 1)));
    }
    return __int_as_float(max(top[0], top[1]));
  }

  float reference_[2] = {kLowest, kLowest};
  float sum_[2] = {0, 0};  // over this thread's columns
};

}  // namespace tilesieve
