// From a warp's scores and dP to P and dS. `rows` is a side's Rows, and `notes` came with the others.
#pragma once

#include "attention/softmax.cuh"
#include "common/sm90_tile.cuh"

namespace tilesieve {

struct Weight {
  float value;
  float slope;  // of the softcap
};

// Shaping comes after masking here, which needs fewer registers, but it loses a hidden score's infinity.
template <ScoreForm kForm>
TS_DEVICE Weight weight_of(float score, ScoreScale scale, float lse2) {
  const bool hidden = kForm != ScoreForm::kScaled && score == -kInfinity;
  const float x = shaped<kForm>(score, scale);
  return {hidden ? 0 : fast_exp2(x * scale.outer - lse2),
          kForm == ScoreForm::kSoftcapped ? __saturatef(1 - x * x) : 1};
}

// Gives P, and leaves in `scores` the factors that turn dP - delta into dS.
template <ScoreForm kForm, class Element, int kColumns>
TS_DEVICE void recompute_weights(Fragment<Element, kColumns>& weights, Accumulator<kColumns>& scores,
                                 ScoreScale scale, const auto& rows, const auto& notes) {
  Accumulator<kColumns> unrounded;
  scores.for_each([&](float& score, int row, int column) {
    const Weight weight = weight_of<kForm>(score, scale, rows.lse2(notes, row, column));
    unrounded(row, column) = weight.value;
    score = weight.value * weight.slope;
  });
  weights.pack(unrounded);
}

// `factors` is an Accumulator or a Fragment.
template <class Element, int kColumns>
TS_DEVICE void differentiate_weights(Fragment<Element, kColumns>& d_scores, Accumulator<kColumns>& d_weights,
                                     auto& factors, const auto& rows, const auto& notes) {
  d_weights.for_each([&](float& value, int row, int column) {
    value = factors(row, column) * (value - rows.delta(notes, row, column));
  });
  d_scores.pack(d_weights);
}

}  // namespace tilesieve
