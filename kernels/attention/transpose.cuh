// Transposes all of an e4m3 V ahead of a long call, a tile to a block.
#pragma once

#include "attention/transposed_values.cuh"

namespace tilesieve {

__global__ void __launch_bounds__(kPassThreads) attention_transpose(const TransposeParams params) {
  constexpr int kSide = kTransposedKeys;
  __shared__ SharedTile<kSide, kSide / 2> source;
  __shared__ TransposedValues<kSide> transposed;

  const int first_key = blockIdx.x % params.tiles * kSide;
  const int head = blockIdx.x / params.tiles % params.heads;
  const int batch = blockIdx.x / params.tiles / params.heads;
  const int chunk = threadIdx.x % kSlabChunks;
  const auto for_each_row = [&](auto& tile, const AlignedRows& rows, auto use) {
#pragma unroll
    for (int first_row = 0; first_row < kSide; first_row += kPassThreads / kSlabChunks) {
      const int row = first_row + threadIdx.x / kSlabChunks;
      auto* global = reinterpret_cast<uint4*>(rows.head(batch, head) + (first_key + row) * rows.token_stride);
      use(reinterpret_cast<uint4&>(tile.chunk(row, chunk * kChunkColumns)), global + chunk, row);
    }
  };

  for_each_row(source, params.values, [&](uint4& shared, const uint4* global, int row) {
    shared = first_key + row < params.keys && chunk < params.row_chunks ? __ldg(global) : uint4{};
  });
  __syncthreads();
  if (threadIdx.x < kSide) transposed.take_keys(source, threadIdx.x / kWarpSize * kWarpSize);
  __syncthreads();
  for_each_row(transposed, params.transposed, [](uint4& shared, uint4* global, int) { *global = shared; });
}

}  // namespace tilesieve
