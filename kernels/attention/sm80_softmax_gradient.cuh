// The softmax's step of the warp-level backward pass.
#pragma once

#include "attention/sm80_logits.cuh"

namespace tilesieve {

// Of the soft cap, from its result.
template <class Config>
TS_DEVICE float slope_at(float x) {
  return Config::kScoreForm == ScoreForm::kSoftcapped ? __saturatef(1 - x * x) : 1;
}

// Turns logits into P, and dP into dS. terms_of(tile, row, notes) gives a pair's query's terms.
template <class Config, class Chunk, class TermsOf>
TS_DEVICE void differentiate_softmax(typename Chunk::Scores& p, typename Chunk::Scores& d_p,
                                     const Chunk& chunk, float to_logit, TermsOf terms_of) {
  chunk.hide(p, -kInfinity);
  chunk.for_each([&](int tile, int row, int column, const auto& notes, bool) {
    const RowTerms<1> terms = terms_of(tile, row, notes);
    float& x = p[tile](row, column);
    const float slope = slope_at<Config>(x);
    x = fast_exp2(x * to_logit - terms.lse2[0]);
    d_p[tile](row, column) = x * ((d_p[tile](row, column) - terms.delta[0]) * slope);
  });
}

}  // namespace tilesieve
