// A call of a norm that has passed the checks.
#pragma once

#include <compare>

#include "norm/params.h"
#include "runtime/element_type.h"
#include "tilesieve/core.h"

namespace tilesieve::norm {

enum class Pass : std::uint8_t { kRmsForward, kRmsBackward, kPolyForward, kPolyBackward };

// Which of the types in kernels/norm/rms.h and poly.h, and on what.
struct Operator {
  Pass pass;
  ElementType element;
  ElementType parameter;
  bool partnered = false;  // RMSNorm adds, or PolyNorm is gated
  bool clamped = false;    // PolyNorm only
  bool learns = false;     // RMSNorm's backward pass only: d_weight is wanted

  auto operator<=>(const Operator&) const = default;
};

struct Problem {
  DLDevice device;
  Operator op;
  Params params;  // but for `terms`, which a back end takes from the workspace
  void* d_weight = nullptr;
  void* d_bias = nullptr;
};

// Of x alone, which is all that a workspace's size depends on.
struct Extent {
  DLDevice device;
  ElementType element;
  int rows;
  int width;
};

}  // namespace tilesieve::norm
