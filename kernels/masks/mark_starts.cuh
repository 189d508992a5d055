// A block for each chunk of the bitmap, and a warp for each word.
#pragma once

#include "masks/block.cuh"
#include "masks/steps.h"

namespace tilesieve::masks {

__global__ void __launch_bounds__(MarkStarts::kThreads) mark_starts(const MarkStarts step) {
  __shared__ uint32_t words[32];
  take_turn();
  const int entry = blockIdx.x / step.bitmap.chunks();
  const int chunk = blockIdx.x % step.bitmap.chunks();

  const int token = chunk * StartBitmap::kChunk + threadIdx.x;
  const uint32_t starts = __ballot_sync(kAllLanes, step.is_start(entry, token));
  if (lane_index() == 0) words[warp_index()] = starts;
  __syncthreads();
  if (warp_index() != 0) return;

  const uint32_t word = words[lane_index()];
  step.bitmap.words(entry)[chunk * 32 + lane_index()] = word;
  const uint32_t digest = __ballot_sync(kAllLanes, word != 0);
  if (lane_index() == 0) step.bitmap.digests(entry)[chunk] = digest;
}

}  // namespace tilesieve::masks
