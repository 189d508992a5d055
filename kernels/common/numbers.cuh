// The 16-bit formats, and the special functions that the hardware approximates.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cuda/std/limits>
#include <cuda/std/type_traits>

#include "common/portable.h"

namespace tilesieve {

using Float16 = __half;
using BFloat16 = __nv_bfloat16;

inline constexpr float kInfinity = cuda::std::numeric_limits<float>::infinity();
inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

template <class Element>
TS_DEVICE uint32_t pack_pair(float low, float high) {
  if constexpr (cuda::std::is_same_v<Element, Float16>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <class Element>
TS_DEVICE float2 unpack_pair(uint32_t pair) {
  if constexpr (cuda::std::is_same_v<Element, Float16>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
}

// Of two runs of eight elements.
template <class Element>
TS_DEVICE float dot(uint4 left, uint4 right) {
  float sum = 0;
  const auto add = [&](uint32_t left_pair, uint32_t right_pair) {
    const float2 a = unpack_pair<Element>(left_pair);
    const float2 b = unpack_pair<Element>(right_pair);
    sum = fmaf(a.y, b.y, fmaf(a.x, b.x, sum));
  };
  add(left.x, right.x);
  add(left.y, right.y);
  add(left.z, right.z);
  add(left.w, right.w);
  return sum;
}

// One instruction each; exp2f spends three more on subnormal results.
TS_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TS_DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TS_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TS_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace tilesieve
