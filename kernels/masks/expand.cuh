// The blocks take the rows of all planes in turn.
#pragma once

#include "masks/block.cuh"
#include "masks/steps.h"

namespace tilesieve::masks {

__global__ void __launch_bounds__(Expand::kThreads) expand_pairs(const Expand step) {
  take_turn();
  for (int64_t row = blockIdx.x; row < step.rows(); row += gridDim.x)
    step.write(row, threadIdx.x, Expand::kThreads);
}

}  // namespace tilesieve::masks
