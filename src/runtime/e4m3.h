// The 8-bit format with three mantissa bits, which has no infinity.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>

namespace tilesieve::runtime {

inline constexpr std::uint32_t kE4m3Nan = 0x7f;
inline constexpr std::uint32_t kE4m3BiasGap = (127 - 7) << 3;

constexpr float from_e4m3(unsigned char byte) {
  const std::uint32_t magnitude = byte & 0x7fU;
  if (magnitude == kE4m3Nan) return std::numeric_limits<float>::quiet_NaN();
  const float size = magnitude < 8 ? static_cast<float>(magnitude) * 0x1p-9F
                                   : std::bit_cast<float>((magnitude + kE4m3BiasGap) << 20);
  return byte == magnitude ? size : -size;
}

}  // namespace tilesieve::runtime
