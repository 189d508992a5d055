// What a header needs in order to compile both for the host and under NVRTC.
#pragma once

#include <cuda/std/cstdint>

#ifdef __CUDACC__
#define TS_PORTABLE __host__ __device__ __forceinline__
#define TS_DEVICE __device__ __forceinline__
#else
#define TS_PORTABLE inline
#endif

namespace tilesieve {

using cuda::std::int64_t;
using cuda::std::uint16_t;
using cuda::std::uint32_t;
using cuda::std::uint64_t;

inline constexpr int kIntMax = 0x7fffffff;

template <class T>
TS_PORTABLE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TS_PORTABLE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
TS_PORTABLE constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

// For a dividend that is not negative.
template <class T>
TS_PORTABLE constexpr T ceil_div(T dividend, T divisor) {
  return (dividend + divisor - 1) / divisor;
}

// The lowest `count` bits; any count is allowed.
TS_PORTABLE uint32_t low_bits(int count) {
#ifdef __CUDA_ARCH__
  return __funnelshift_lc(~0U, 0U, greater(count, 0));
#else
  return count >= 32 ? ~0U : (1U << greater(count, 0)) - 1;
#endif
}

// For a value whose consequences are cheaper to work out again in a loop than to keep in registers.
TS_PORTABLE int unhoisted(int value) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+r"(value));
#endif
  return value;
}

#ifdef __CUDACC__
TS_DEVICE uint32_t shared_address(const void* object) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(object));
}
#endif

}  // namespace tilesieve
