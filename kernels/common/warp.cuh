// A thread's place in its warp, and exchanges among lanes.
#pragma once

#include "common/portable.h"

namespace tilesieve {

inline constexpr int kWarpSize = 32;
inline constexpr uint32_t kAllLanes = ~0U;

TS_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }

// For addresses that are cheaper to work out again in a loop than to keep in registers.
TS_DEVICE uint32_t unhoisted_lane_index() {
  uint32_t lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// Hides how a pointer was made, so that the compiler keeps it instead of working it out again in each round.
template <class T>
TS_DEVICE T* opaque(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

// For a value that all lanes share. Told so, the compiler moves what depends on it to the uniform datapath.
TS_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

TS_DEVICE int warp_index() { return uniform(threadIdx.x / kWarpSize); }

// Over aligned groups of kLanes lanes; every lane of a group gets the result.
template <int kLanes>
TS_DEVICE float lane_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

template <int kLanes>
TS_DEVICE float lane_max(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

}  // namespace tilesieve
