#pragma once

#include "common/portable.h"

namespace tilesieve {

// How a dot product s becomes a base-2 logit.
enum class ScoreForm : cuda::std::uint8_t {
  kScaled,     // outer * s, where outer > 0 so that maxima and masks can work on s itself
  kPrescaled,  // outer * (inner * s), for a scale that is zero or negative
  kSoftcapped  // outer * tanh(inner * s)
};

struct ScoreScale {
  float inner;
  float outer;
};

}  // namespace tilesieve
