// The LSE of a call with no keys, for which no tensor map can be made.
#pragma once

#include "attention/pass_params.h"
#include "common/numbers.cuh"

namespace tilesieve {

__global__ void __launch_bounds__(kPassThreads) attention_keyless(const KeylessParams params) {
  const int64_t row = int64_t{blockIdx.x} * kPassThreads + threadIdx.x;
  if (row >= params.rows) return;
  const int64_t head = row / params.query_length % params.heads;
  params.lse[row] = params.sinks.data ? params.sinks.data[head * params.sinks.stride] : -kInfinity;
}

}  // namespace tilesieve
