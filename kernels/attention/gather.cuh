// Makes a contiguous copy of an operand whose strides or alignment the copy engine cannot follow.
#pragma once

#include "attention/pass_params.h"

namespace tilesieve {

__global__ void __launch_bounds__(kPassThreads) attention_gather(const GatherParams params) {
  const int64_t chunk = int64_t{blockIdx.x} * kPassThreads + threadIdx.x;
  if (chunk >= params.chunks) return;

  const int64_t row = chunk / params.row_chunks;
  const int64_t token = row / params.heads;
  const uint16_t* source = params.source + token / params.tokens * params.batch_stride +
                           token % params.tokens * params.token_stride +
                           row % params.heads * params.head_stride +
                           chunk % params.row_chunks * 8 * params.channel_stride;
  const auto pair = [&](int i) {
    return source[i * params.channel_stride] | uint32_t{source[(i + 1) * params.channel_stride]} << 16;
  };
  static_cast<uint4*>(params.destination)[chunk] = {pair(0), pair(2), pair(4), pair(6)};
}

}  // namespace tilesieve
