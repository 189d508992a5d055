// How each compile-time choice reads in a kernel's name and in its source.
#pragma once

#include <array>
#include <string_view>

#include "attention/problem.h"
#include "attention/score_form.h"

namespace tilesieve::attention {

struct Spelling {
  std::string_view label;
  std::string_view code;
};

inline Spelling spell(ElementType element) {
  constexpr std::array<Spelling, 3> kElements = {
      {{"fp16", "tilesieve::Float16"}, {"bf16", "tilesieve::BFloat16"}, {"fp32", "float"}}};
  return kElements.at(static_cast<std::size_t>(element));
}

inline Spelling spell(MaskKind mask) {
  constexpr std::array<Spelling, 4> kMasks = {{{"dense", "DenseMask"},
                                               {"causal", "CausalMask"},
                                               {"intervals", "IntervalMask"},
                                               {"grid", "NeighborhoodMask"}}};
  return kMasks.at(static_cast<std::size_t>(mask));
}

inline Spelling spell(ScoreForm form) {
  constexpr std::array<Spelling, 3> kForms = {
      {{"", "kScaled"}, {".prescaled", "kPrescaled"}, {".softcap", "kSoftcapped"}}};
  return kForms.at(static_cast<std::size_t>(form));
}

}  // namespace tilesieve::attention
