// The largest visible logit of each query in each block of keys, taken from the scores as they pass.
#pragma once

#include "attention/pass_params.h"
#include "attention/score_form.h"
#include "common/accumulator.cuh"
#include "common/numbers.cuh"

namespace tilesieve {

// Positive floats order as signed integers do, and negative ones as unsigned integers do, reversed. Nothing
// waits for the result.
TS_DEVICE void raise_to(float* maximum, float value) {
  __builtin_assume(__isGlobal(maximum));
  if (__float_as_int(value) >= 0) {
    atomicMax(reinterpret_cast<int*>(maximum), __float_as_int(value));
  } else {
    atomicMin(reinterpret_cast<uint32_t*>(maximum), __float_as_uint(value));
  }
}

// For a whole warp. `scores` are shaped, and -infinity where hidden or past the last key. `tokens` are the
// queries in this thread's two rows, or -1, and `head_row` is (batch * heads + head) * queries. The columns
// start at `first_key`, a multiple of 16; a block may straddle any number of calls.
template <int kColumns>
TS_DEVICE void raise_block_maxima(const BlockMaxima& maxima, Accumulator<kColumns>& scores, ScoreScale scale,
                                  int64_t head_row, const int (&tokens)[2], int first_key) {
  constexpr int kSmallestBlock = 16;
  static_assert(kColumns % kSmallestBlock == 0);

  // Of the four lanes that share two rows, the even ones gather the first and the odd ones the second.
  const bool odd = lane_index() % 2 != 0;
  const int token = odd ? tokens[1] : tokens[0];
  const bool writes = token >= 0 && lane_index() % 4 < 2;
  float* const row_maxima = static_cast<float*>(maxima.data) + (head_row + token) * maxima.blocks;

  float top[2] = {-kInfinity, -kInfinity};
#pragma unroll
  for (int key = 0; key < kColumns; key += kSmallestBlock) {
#pragma unroll
    for (int i = 0; i < 8; ++i) top[i / 4] = fmaxf(top[i / 4], scores(i / 4, key / 4 + i % 4));
    const int block = (first_key + key) >> maxima.shift;
    const int next = key + kSmallestBlock;
    if (next < kColumns && (first_key + next) >> maxima.shift == block) continue;

    float largest = fmaxf(odd ? top[1] : top[0], __shfl_xor_sync(kAllLanes, odd ? top[0] : top[1], 1));
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
    if (writes && largest > -kInfinity) raise_to(row_maxima + block, largest * (scale.outer * kLn2));
    top[0] = top[1] = -kInfinity;
  }
}

}  // namespace tilesieve
