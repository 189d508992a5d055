// The 16-bit formats, converted without branches so that loops over them vectorise.
#pragma once

#include <bit>
#include <cstdint>

namespace tilesieve::runtime {

constexpr std::uint32_t choose_bits(bool condition, std::uint32_t if_true, std::uint32_t if_false) {
  const std::uint32_t all = 0U - static_cast<std::uint32_t>(condition);
  return (if_true & all) | (if_false & ~all);
}

inline constexpr std::uint32_t kFloatMagnitude = 0x7fffffff;
inline constexpr std::uint32_t kFloatInfinity = 0x7f800000;

// Drops the low bits, rounding to nearest, ties to even.
constexpr std::uint32_t rounded_shift(std::uint32_t bits, int dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped;
}

class BFloat16 {
 public:
  explicit constexpr BFloat16(float value) : bits_(static_cast<std::uint16_t>(encode(value))) {}
  explicit constexpr operator float() const { return std::bit_cast<float>(std::uint32_t{bits_} << 16); }

 private:
  static constexpr std::uint32_t kNan = 0x7fc0;

  static constexpr std::uint32_t encode(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    return choose_bits((bits & kFloatMagnitude) > kFloatInfinity, kNan, rounded_shift(bits, 16));
  }

  std::uint16_t bits_;
};

class Float16 {
 public:
  explicit constexpr Float16(float value) : bits_(static_cast<std::uint16_t>(encode(value))) {}

  explicit constexpr operator float() const {
    const std::uint32_t magnitude = bits_ & ~kSign;
    const std::uint32_t normal = (magnitude << kDroppedBits) + kBiasGap;
    const auto subnormal =
        std::bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
    const std::uint32_t finite = choose_bits(magnitude < kSmallestNormal, subnormal, normal);
    return std::bit_cast<float>(((bits_ & kSign) << 16) |
                                choose_bits(magnitude < kInfinity, finite, normal | kFloatInfinity));
  }

 private:
  static constexpr std::uint32_t kSign = 0x8000;
  static constexpr std::uint32_t kSmallestNormal = 0x0400;
  static constexpr std::uint32_t kInfinity = 0x7c00;
  static constexpr std::uint32_t kNan = 0x7e00;
  static constexpr int kDroppedBits = 13;
  static constexpr std::uint32_t kBiasGap = (127U - 15U) << 23;

  static constexpr std::uint32_t encode(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = bits & kFloatMagnitude;
    const std::uint32_t normal = rounded_shift(magnitude - kBiasGap, kDroppedBits);
    // Floats just above 0.5 are spaced like the subnormals, so this sum does the rounding.
    const std::uint32_t subnormal = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) -
                                    std::bit_cast<std::uint32_t>(0.5F);
    const std::uint32_t number = choose_bits(magnitude < std::bit_cast<std::uint32_t>(0x1p-14F), subnormal,
                                             choose_bits(normal < kInfinity, normal, kInfinity));
    return ((bits >> 16) & kSign) | choose_bits(magnitude > kFloatInfinity, kNan, number);
  }

  std::uint16_t bits_;
};

}  // namespace tilesieve::runtime
