// How attention's own compile-time choices read in a kernel's name and in its source.
#pragma once

#include <array>
#include <string_view>

#include "attention/problem.h"
#include "attention/score_form.h"
#include "runtime/spelling.h"

namespace tilesieve::attention {

using runtime::spell;
using runtime::Spelling;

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
