// The pass after a warp-level kernel that sums dQ. A block scales and rounds one run of queries.
#pragma once

#include "attention/dq_squares.h"
#include "common/numbers.cuh"

namespace tilesieve {

template <class Element>
__global__ void __launch_bounds__(kPassThreads) attention_round(const __grid_constant__ RoundParams params) {
  constexpr int kRowThreads = DqSquares::kChannels / 8;
  constexpr int kRowsAtOnce = kPassThreads / kRowThreads;
  constexpr int kRounds = DqSquares::kQueries / kRowsAtOnce;

  const DqSquares& squares = params.squares;
  const int run = blockIdx.x;
  const int stream = run / squares.runs;
  const int first_row = threadIdx.x / kRowThreads;
  const int channel = threadIdx.x % kRowThreads * 8;
  if (channel >= params.head_size) return;

  float4 sums[kRounds][2];
#pragma unroll
  for (int i = 0; i < 2 * kRounds; ++i) {
    const float* first = squares.at(run, first_row + i / 2 * kRowsAtOnce, channel + i % 2);
    sums[i / 2][i % 2] = __ldcs(reinterpret_cast<const float4*>(first));
  }

  char* d_q = params.d_q.head(stream / squares.heads, stream % squares.heads) + channel * sizeof(Element);
  const auto pair = [&](float even, float odd) {
    return pack_pair<Element>(even * params.scale, odd * params.scale);
  };
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const auto& [even, odd] = sums[round];
    const int query = run % squares.runs * DqSquares::kQueries + first_row + round * kRowsAtOnce;
    if (query < params.queries) {
      *reinterpret_cast<uint4*>(d_q + query * params.d_q.token_stride) = {
          pair(even.x, odd.x), pair(even.y, odd.y), pair(even.z, odd.z), pair(even.w, odd.w)};
    }
  }
}

}  // namespace tilesieve
