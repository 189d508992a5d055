// Calls whose arguments have been checked, as the back ends take them.
#pragma once

#include <optional>

#include "moe/dispatch.h"
#include "moe/operands.h"
#include "tilesieve/moe.h"

namespace tilesieve::moe {

struct Layer {
  DLDevice device;
  int hidden;  // both are positive multiples of 32
  int inner;
  int total_experts;  // at least routes.experts

  TokenMatrix x;
  Routes routes;  // at most kMaxRoutes; there may be no tokens
  RouteWeights route_weights;
  std::optional<Arrivals> arrivals;  // in place of x: each ticket is a token

  PackedMatrix gate_up;
  PackedMatrix down;
  WeightOrder order = WeightOrder::kGeneral;  // of both
  ExpertNumbers gate_alphas;
  ExpertNumbers up_alphas;
  ExpertNumbers down_alphas;
  ExpertNumbers input_scales;  // both have null data if activations stay in bfloat16
  ExpertNumbers inner_scales;
  Activation activation;
};

// Leaves room in an int for the rows that pad each expert's to a multiple of 8.
inline constexpr int kMaxRoutes = 1 << 30;

// The weights times quantised activations in the padded layout. Only live rows are read or written.
struct PaddedProduct {
  // Rows come as in Experts::gate_up, and the result is activated and quantised.
  struct Gated {
    Activation activation;
    ExpertNumbers scales;
    PaddedCodes out;  // rows / 2 columns
  };

  DLDevice device;
  Padding padding;  // experts * capacity is at most kMaxRoutes
  PackedMatrix weights;
  WeightOrder order = WeightOrder::kGeneral;
  int rows;  // of the weights: a multiple of 8, or of 64 if gated
  PaddedCodes tokens;
  ExpertNumbers alphas;

  std::optional<Gated> gated;
  BFloat16Bits* out;  // unless gated: [experts][capacity][rows], aligned to 16 bytes
};

}  // namespace tilesieve::moe
