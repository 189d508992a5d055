// What the host passes to the two kernels that take each route by itself.
#pragma once

#include "common/divisor.h"
#include "moe/operands.h"

namespace tilesieve::moe {

inline constexpr int kMostDirectWarps = 32;  // in a block
inline constexpr int kMostDirectParts = 8;

// A matrix whose steps are shared out among some warps.
struct DirectMatrix {
  PackedMatrix weights;
  Divisor parts;

  TS_PORTABLE int first_step(int part) const { return weights.steps * part / parts; }
  TS_PORTABLE int padded_columns() const { return weights.steps * kStepColumns; }
};

struct DirectParams {
  Routes routes;
  Divisor top_k;
  RouteWeights route_weights;
  TokenMatrix x;
  int hidden;
  DirectMatrix gate_up;
  DirectMatrix down;
  ExpertNumbers gate_up_alphas[2];
  ExpertNumbers down_alphas;
  ExpertNumbers input_scales;  // both have null data if activations stay in bfloat16
  ExpertNumbers inner_scales;
  Activation activation;
  BFloat16Bits* inner;
  BFloat16Bits* out;

  TS_PORTABLE BFloat16Bits* inner_row(int64_t route) const { return inner + route * down.padded_columns(); }
};

}  // namespace tilesieve::moe
