// Adds up dK (grid row 0) and dV (row 1) where several streams shared a KV head.
#pragma once

#include "attention/pass_params.h"
#include "common/numbers.cuh"

namespace tilesieve {

template <class Element>
__global__ void __launch_bounds__(kPassThreads) attention_parts(const __grid_constant__ PartsParams params) {
  const auto [all_parts, sums, row_quads] = params.gradients[blockIdx.y];
  const int64_t quad = int64_t{blockIdx.x} * kPassThreads + threadIdx.x;
  const int64_t row = quad / row_quads;
  if (row >= params.rows) return;

  const int64_t token = row / params.kv_heads;
  const int64_t head = token / params.key_length * params.kv_heads + row % params.kv_heads;
  const int64_t part_quads = int64_t{params.key_length} * row_quads;
  const float4* parts = reinterpret_cast<const float4*>(all_parts) +
                        head * params.parts_per_head * part_quads + token % params.key_length * row_quads +
                        quad % row_quads;

  float4 sum = {};
#pragma unroll 4
  for (int part = 0; part < params.parts_per_head; ++part) {
    const float4 term = __ldcs(parts + part * part_quads);
    sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
  }
  static_cast<uint2*>(sums)[quad] = {pack_pair<Element>(sum.x, sum.y), pack_pair<Element>(sum.z, sum.w)};
}

}  // namespace tilesieve
