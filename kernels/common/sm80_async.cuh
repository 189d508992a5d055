// A thread's asynchronous copies from global to shared memory.
#pragma once

#include "common/numbers.cuh"

namespace tilesieve {

// Fills with zeros unless `wanted`. Two bytes are too few to copy asynchronously.
template <int kBytes>
TS_DEVICE void start_copy(uint32_t to, const void* from, bool wanted) {
  if constexpr (kBytes == 16) {
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
                 :
                 : "r"(to), "l"(from), "r"(int{wanted})
                 : "memory");
  } else if constexpr (kBytes >= 4) {
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, p; }"
                 :
                 : "r"(to), "l"(from), "r"(int{wanted}), "n"(kBytes)
                 : "memory");
  } else {
    *static_cast<uint16_t*>(__cvta_shared_to_generic(to)) =
        wanted ? __ldg(static_cast<const uint16_t*>(from)) : 0;
  }
}

// This thread's, that is.
TS_DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

TS_DEVICE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all this thread's groups but the kNewest.
template <int kNewest>
TS_DEVICE void await_copies_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kNewest) : "memory");
}

}  // namespace tilesieve
