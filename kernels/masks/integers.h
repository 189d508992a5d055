// The integers that describe a mask, and the bit searches that preparation needs.
#pragma once

#include "common/portable.h"

namespace tilesieve::masks {

// A caller's tensor of up to four axes. The width is a value, so that one kernel serves every integer type.
struct IntegerView {
  const void* data;    // null if the tensor is absent
  int64_t strides[4];  // in elements; 0 along an axis that is missing or broadcast
  int width;           // in bytes

  TS_PORTABLE int64_t at(int first, int second = 0, int third = 0, int fourth = 0) const {
    const int64_t index = first * strides[0] + second * strides[1] + third * strides[2] + fourth * strides[3];
    if (width == 4) return static_cast<const int*>(data)[index];
    if (width == 8) return static_cast<const int64_t*>(data)[index];
    if (width == 2) return static_cast<const uint16_t*>(data)[index];
    return static_cast<const unsigned char*>(data)[index];
  }
};

// Every value that a caller supplies passes through here, after which 32-bit arithmetic cannot overflow.
TS_PORTABLE int at_most(int64_t value, int limit) {
  return static_cast<int>(clamped<int64_t>(value, 0, limit));
}

// Both searches need a bit that is set.
TS_PORTABLE int lowest_bit(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __ffs(bits) - 1;
#else
  return __builtin_ctz(bits);
#endif
}

TS_PORTABLE int highest_bit(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return 31 - __clz(bits);
#else
  return 31 - __builtin_clz(bits);
#endif
}

}  // namespace tilesieve::masks
