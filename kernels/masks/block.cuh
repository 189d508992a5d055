// What the threads of a preparation kernel do together.
//
// These kernels run for a microsecond or two from a cold instruction cache, and their loops mostly run once,
// so they keep the loops rolled.
#pragma once

#include "common/portable.h"

namespace tilesieve::masks {

inline constexpr uint32_t kAllLanes = ~0U;

TS_DEVICE int lane_index() { return threadIdx.x % 32; }
TS_DEVICE int warp_index() { return threadIdx.x / 32; }

// Comes before a kernel's first access to memory. From sm_90 on, a kernel is launched while its predecessor
// in the stream still runs: this waits for that one to finish, then lets the next one be launched.
TS_DEVICE void take_turn() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <class T>
TS_DEVICE T sum_through_lane(T value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// The sum of `value` over the earlier threads of the block. A block may call this once.
template <class T>
TS_DEVICE T sum_before_thread(T value) {
  __shared__ T warp_sums[32];
  const T through_lane = sum_through_lane(value);
  if (lane_index() == 31) warp_sums[warp_index()] = through_lane;
  __syncthreads();
  const T earlier_warps = sum_through_lane(lane_index() < warp_index() ? warp_sums[lane_index()] : T{0});
  return __shfl_sync(kAllLanes, earlier_warps, 31) + through_lane - value;
}

// True in the last of `blocks` blocks to get here, which then sees what the others wrote before they did.
// The counter starts at zero and wraps back to it.
TS_DEVICE bool arrives_last(uint32_t* arrivals, uint32_t blocks) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    uint32_t earlier;
    asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(arrivals), "r"(blocks - 1)
                 : "memory");
    last = earlier == blocks - 1;
  }
  return __syncthreads_or(last);
}

}  // namespace tilesieve::masks
