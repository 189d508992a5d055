// A block for each batch entry, and a stretch of its lengths for each thread.
#pragma once

#include "masks/block.cuh"
#include "masks/steps.h"

namespace tilesieve::masks {

__global__ void __launch_bounds__(SumLengths::kThreads) sum_lengths(const SumLengths step) {
  take_turn();
  const int entry = blockIdx.x;
  const int stretch = ceil_div(step.count, SumLengths::kThreads);
  const int begin = threadIdx.x * stretch;
  const int end = lesser(begin + stretch, step.count);

  int64_t own = 0;
#pragma unroll 1
  for (int index = begin; index < end; ++index) own += step.length(entry, index);
  int64_t offset = sum_before_thread(own);

  int* offsets = step.offsets_of(entry);
  if (threadIdx.x == 0) offsets[0] = 0;
#pragma unroll 1
  for (int index = begin; index < end; ++index) {
    offset += step.length(entry, index);
    offsets[index + 1] = at_most(offset, step.tokens);
  }
}

}  // namespace tilesieve::masks
