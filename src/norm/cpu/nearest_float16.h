// Rounds a float as float16 would, in a third of the instructions that it takes to get there and back.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "runtime/halves.h"

namespace tilesieve::norm::cpu {

class NearestFloat16 {
 public:
  // Floats 2^13 times as large are spaced as the float16s are, so adding one does the rounding.
  explicit NearestFloat16(float value) {
    const auto binade = std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) & runtime::kFloatInfinity);
    const float larger = std::min(std::max(binade, 0x1p-14F), 0x1p16F) * 0x1p13F;
    const float nearest = (std::abs(value) + larger) - larger;
    value_ = std::copysign(nearest > kLargest ? INFINITY : nearest, value);
  }

  explicit operator float() const { return value_; }

 private:
  static constexpr float kLargest = 65504;

  float value_;
};

}  // namespace tilesieve::norm::cpu
