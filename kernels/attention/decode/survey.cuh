// Under a mask, a block for each bundle lists the key tiles that are left to it.
#pragma once

#include "attention/decode/params.h"
#include "masks/block.cuh"

namespace tilesieve::attention::decode {

__global__ void __launch_bounds__(kMostSurveyingThreads) survey(const __grid_constant__ Params params) {
  masks::take_turn();
  const Work& work = params.work;
  const int bundle = blockIdx.x;
  const Strand strand = work.packing.strand(params.crews.strand(bundle, 0));
  const TileMask mask = work.mask_of(strand);

  // Each thread has a stretch of the tiles.
  const Range tiles = tiles_over<TileMask::kKeyTile>(work.keys(strand));
  const int stretch = ceil_div<int>(tiles.end - tiles.begin, blockDim.x);
  const int first = tiles.begin + threadIdx.x * stretch;
  const auto for_each_survivor = [&](auto visit) {
#pragma unroll 1
    for (int tile = first; tile < lesser(first + stretch, tiles.end); ++tile) {
      if (mask.cover(work.query_tile(strand), tile) != Cover::kHidden) visit(tile);
    }
  };

  int count = 0;
  for_each_survivor([&](int) { ++count; });
  int listed = masks::sum_before_thread(count);
  for_each_survivor([&](int tile) { params.crews.survivors.tiles(bundle)[listed++] = tile; });
  if (threadIdx.x == blockDim.x - 1) params.crews.survivors.count(bundle) = listed;
}

}  // namespace tilesieve::attention::decode
