// Plans what a rank sends to the owners of its tokens' experts.
#pragma once

#include "common/overlap.cuh"
#include "moe/params.h"

namespace tilesieve::moe {

// A thread for each route.
template <bool kLists>
__global__ void __launch_bounds__(kPassThreads) dispatch_routes(const __grid_constant__ Dispatch dispatch) {
  await_previous_kernel();
  admit_next_kernel();
  const int route = blockIdx.x * kPassThreads + threadIdx.x;
  if (route >= dispatch.routes.count()) return;
  if constexpr (kLists) {
    dispatch.list(route);
  } else {
    dispatch.address(route);
  }
}

}  // namespace tilesieve::moe
