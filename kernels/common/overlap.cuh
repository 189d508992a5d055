// Programmatic dependent launch: a kernel may start before the one ahead of it in the stream has finished.
#pragma once

#include "common/portable.h"

namespace tilesieve {

// Until then a thread may not write to global memory, nor read what the kernel ahead writes.
TS_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel starts once every block has said so. Say it only after await_previous_kernel: then whatever
// came before this kernel is complete when the next one starts.
TS_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace tilesieve
