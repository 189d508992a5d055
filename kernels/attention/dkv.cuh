// Adds up dK (grid row 0) and dV (row 1) where several streams shared a KV head.
#pragma once

#include "attention/pass_params.h"
#include "common/numbers.cuh"

namespace tilesieve {

template <class Element, int kHeadSize>
__global__ void __launch_bounds__(kPassThreads) attention_dkv(const DkvParams params) {
  constexpr int kRowQuads = kHeadSize / 4;
  const int64_t quad = int64_t{blockIdx.x} * kPassThreads + threadIdx.x;
  if (quad >= params.quads) return;

  const int64_t row = quad / kRowQuads;
  const int64_t key = row / params.kv_heads % params.key_length;
  const int64_t head = row / params.kv_heads / params.key_length * params.kv_heads + row % params.kv_heads;
  const int64_t part_quads = int64_t{params.key_length} * kRowQuads;
  const float4* parts = reinterpret_cast<const float4*>(params.parts) +
                        (blockIdx.y * params.quads + head * part_quads) * params.parts_per_head +
                        key * kRowQuads + quad % kRowQuads;

  float4 sum = {};
#pragma unroll 4
  for (int part = 0; part < params.parts_per_head; ++part) {
    const float4 term = __ldcs(parts + part * part_quads);
    sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
  }
  static_cast<uint2*>(blockIdx.y == 0 ? params.d_k : params.d_v)[quad] = {pack_pair<Element>(sum.x, sum.y),
                                                                          pack_pair<Element>(sum.z, sum.w)};
}

}  // namespace tilesieve
