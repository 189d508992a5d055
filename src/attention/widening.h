// Turns an FP8 problem into a bfloat16 one, for the back ends that have no FP8 arithmetic.
#pragma once

#include <compare>

#include "attention/problem.h"
#include "attention/widen_params.h"
#include "runtime/carver.h"
#include "runtime/kernel.h"

namespace tilesieve::attention {

struct WidenVariant {
  auto operator<=>(const WidenVariant&) const = default;

  static runtime::KernelSpec spec();
};

class Widening {
 public:
  // Takes room for a copy of each operand.
  Widening(const Problem& narrow, runtime::Carver& carver);

  // Its operands are the copies, which `run` fills.
  const Problem& problem() const { return problem_; }
  void run(Stream stream) const;

 private:
  Problem problem_;
  WidenParams params_ = {};
  unsigned operands_ = 0;
};

}  // namespace tilesieve::attention
