// Adds each token's rows, by the router's weights.
#pragma once

#include "common/overlap.cuh"
#include "common/warp.cuh"
#include "moe/octet.cuh"
#include "moe/params.h"

namespace tilesieve::moe {

// A thread takes kOctets octets of kChoices rows at a time, so that it has several loads in flight even for a
// token with one route.
template <int kChoices, int kOctets>
__global__ void __launch_bounds__(kPassThreads) combine(const __grid_constant__ CombineParams params) {
  const auto& [rows, route_rows, weights, out, row_count, tokens, top_k, columns] = params.combination;
  const int block = blockIdx.x;
  const int token = block / params.parts;
  const int span = blockDim.x * kOctetColumns;
  const int first_column = block % params.parts * kOctets * span + threadIdx.x * kOctetColumns;
  if (!params.plan_is_ready) await_previous_kernel();

  float2 sums[kOctets][4] = {};
  for (int first = 0; first == 0 || first < top_k; first += kChoices) {
    const int own_choice = first + lane_index() % kChoices;
    const int own_row = own_choice < top_k ? fresh(route_rows[token * top_k + own_choice]) : kNoRow;
    const float own_weight = own_choice < top_k ? weights.at(token, own_choice) : 0;
    await_previous_kernel();
    admit_next_kernel();

    Octet terms[kChoices][kOctets] = {};
    float factors[kChoices];
#pragma unroll
    for (int i = 0; i < kChoices; ++i) {
      const int row = __shfl_sync(kAllLanes, own_row, i);
      const float weight = __shfl_sync(kAllLanes, own_weight, i);
      const bool live = row >= 0 && row < row_count;
      factors[i] = live ? weight : 0;
#pragma unroll
      for (int j = 0; j < kOctets; ++j) {
        const int column = first_column + j * span;
        if (live && column < columns) terms[i][j] = load_octet(rows + int64_t{row} * columns + column);
      }
    }
#pragma unroll
    for (int i = 0; i < kChoices * kOctets; ++i) {
      const Octet term = terms[i / kOctets][i % kOctets] * factors[i / kOctets];
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        sums[i % kOctets][pair].x += term.pair(pair).x;
        sums[i % kOctets][pair].y += term.pair(pair).y;
      }
    }
  }

#pragma unroll
  for (int j = 0; j < kOctets; ++j) {
    Octet result;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) result.pairs[pair] = __float22bfloat162_rn(sums[j][pair]);
    const int column = first_column + j * span;
    if (column < columns) store_octet(out + int64_t{token} * columns + column, result);
  }
}

}  // namespace tilesieve::moe
