// A warp for each tile of either side.
#pragma once

#include "masks/block.cuh"
#include "masks/steps.h"

namespace tilesieve::masks {

__global__ void __launch_bounds__(CountTiles::kThreads) count_tiles(const CountTiles step) {
  take_turn();
  const int64_t count = sum_through_lane(step.count(blockIdx.x, lane_index(), CountTiles::kThreads));
  if (lane_index() == CountTiles::kThreads - 1) step.write(blockIdx.x, count);
}

}  // namespace tilesieve::masks
