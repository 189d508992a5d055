// Parts of a problem, as both kinds of GPU kernel take them.
#pragma once

#include <limits>
#include <numbers>

#include "attention/pass_params.h"
#include "attention/problem.h"
#include "attention/score_form.h"

namespace tilesieve::attention {

inline ScoreForm score_form(const Problem& problem) {
  if (problem.softcap != 0) return ScoreForm::kSoftcapped;
  const bool plain = problem.scale >= std::numeric_limits<float>::min() && problem.bias == nullptr;
  return plain ? ScoreForm::kScaled : ScoreForm::kPrescaled;
}

inline ScoreScale score_scale(const Problem& problem) {
  double outer = problem.scale;
  if (score_form(problem) == ScoreForm::kSoftcapped) outer = problem.softcap;
  if (score_form(problem) == ScoreForm::kPrescaled) outer = 1;
  return {static_cast<float>(problem.scale / outer), static_cast<float>(outer * std::numbers::log2e)};
}

inline RowValues row_values(const RowOperand& rows) {
  return {static_cast<float*>(rows.data), rows.batch_stride, rows.head_stride, rows.token_stride};
}

inline Sinks sinks(const Problem& problem) {
  return {static_cast<const float*>(problem.sink), problem.sink_stride};
}

}  // namespace tilesieve::attention
