// Division by a number that the host knows. A GPU has no divide instruction: this takes three instead of
// twenty.
#pragma once

#include "common/portable.h"

namespace tilesieve {

// Stands in for an int. Dividends must not be negative, and nothing may be divided by 0.
class Divisor {
 public:
  Divisor() = default;
  // NOLINTNEXTLINE(misc-explicit-constructor)
  TS_PORTABLE constexpr Divisor(int value) : value_(value) {
    while (int64_t{1} << shift_ < value) ++shift_;
    const auto excess = static_cast<uint64_t>((int64_t{1} << shift_) - value);
    multiplier_ = value > 0 ? static_cast<uint32_t>((excess << 32U) / static_cast<uint64_t>(value) + 1) : 0;
  }

  // NOLINTNEXTLINE(misc-explicit-constructor)
  TS_PORTABLE constexpr operator int() const { return value_; }

  TS_PORTABLE friend constexpr int operator/(int dividend, Divisor by) {
    const auto n = static_cast<uint32_t>(dividend);
    return static_cast<int>((static_cast<uint32_t>(uint64_t{n} * by.multiplier_ >> 32U) + n) >> by.shift_);
  }
  TS_PORTABLE friend constexpr int operator%(int dividend, Divisor by) {
    return dividend - dividend / by * by.value_;
  }

 private:
  int value_ = 1;
  uint32_t multiplier_ = 1;
  uint32_t shift_ = 0;
};

}  // namespace tilesieve
