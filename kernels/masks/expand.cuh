// The blocks take the rows of all planes in turn.
#pragma once

#include "masks/block.cuh"
#include "masks/steps.h"

namespace tilesieve::masks {

__global__ void __launch_bounds__(Expand::kThreads) expand_pairs(const Expand step) {
  take_turn();
  for (int64_t row = blockIdx.x; row < step.rows(); row += gridDim.x) {
    const int plane = row / step.planes.query_length;
    const int query = row % step.planes.query_length;
    for (int token = threadIdx.x; token < step.planes.key_length; token += Expand::kThreads) {
      step.write(plane, query, token);
    }
  }
}

}  // namespace tilesieve::masks
