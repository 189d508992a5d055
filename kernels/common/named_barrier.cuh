// One of the block's sixteen hardware barriers; 0 belongs to __syncthreads.
#pragma once

#include "common/portable.h"

namespace tilesieve {

template <int kThreads>
struct NamedBarrier {
  int id;

  TS_DEVICE void sync() const { asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory"); }
  TS_DEVICE void arrive() const { asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory"); }

  // Like sync, and tells every thread whether any voted yes.
  TS_DEVICE bool any(bool vote) const {
    uint32_t result = vote;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
                 : "+r"(result)
                 : "r"(id), "n"(kThreads)
                 : "memory");
    return result != 0;
  }
};

}  // namespace tilesieve
