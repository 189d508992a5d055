// Turns the live rows of padded NVFP4 activations into a TokenOperand.
#pragma once

#include "common/overlap.cuh"
#include "moe/params.h"
#include "moe/quantize.cuh"

namespace tilesieve::moe {

template <class Group>
__global__ void __launch_bounds__(kPassThreads) expand(const __grid_constant__ ExpandParams params) {
  constexpr int kRowThreads = kStepColumns / kChunkSpan;
  const PaddedCodes& in = params.codes;
  await_previous_kernel();
  admit_next_kernel();

  const int items = *params.list.count * params.steps;
  for (int item = blockIdx.x; item < items; item += gridDim.x) {
    const int index = item / params.steps;
    const auto [expert, first_row, rows, first_tile] = params.list.tiles[index];
    const TokenTile tile = token_tile(rows, params.list.width, index - first_tile);
    const int column = item % params.steps * kStepColumns + threadIdx.x % kRowThreads * kChunkSpan;
    const unsigned char* __restrict__ codes = in.codes;
    const unsigned char* __restrict__ scales = in.scales;
#pragma unroll 4
    for (int i = threadIdx.x / kRowThreads; i < tile.rows; i += kPassThreads / kRowThreads) {
      const int row = tile.first + i;
      CodedOctet low = {};
      CodedOctet high = {};
      if (column < in.columns) {
        const auto* words = reinterpret_cast<const uint32_t*>(codes + in.code_index(expert, row, column));
        const unsigned char scale = scales[in.scale_index(expert, row, column / kBlockColumns)];
        low = {words[0], scale};
        high = {words[1], scale};
      }
      store_pair<Group>(params.out, first_row + row, column, low, high);
    }
  }
}

}  // namespace tilesieve::moe
