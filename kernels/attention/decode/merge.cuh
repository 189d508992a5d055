// A block for each row merges the parts that several crews made of it. Their order is fixed, and so are the
// result's bits.
#pragma once

#include "attention/decode/params.h"
#include "common/numbers.cuh"
#include "common/overlap.cuh"
#include "common/warp.cuh"

namespace tilesieve::attention::decode {

// A lane's four channels of attention over some keys.
struct Part {
  float4 values = {};
  float lse = -kInfinity;
};

// Of part_at(i), for i = first, first + stride, ... below `count`. A batch of loads is in flight together.
template <class PartAt>
TS_DEVICE Part merged(int first, int stride, int count, PartAt part_at) {
  constexpr int kBatch = 8;
  const auto exp = [](float x) { return fast_exp2(x * kLog2E); };
  const auto scaled = [](float4 x, float by) { return float4{x.x * by, x.y * by, x.z * by, x.w * by}; };

  float reference = -1e38F;  // finite, so that an empty part's LSE less the reference is no NaN
  float sum = 0;
  float4 values = {};
#pragma unroll 1
  for (; first < count; first += kBatch * stride) {
    Part parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * stride < count) parts[i] = part_at(first + i * stride);
    }
    const float earlier = reference;
#pragma unroll
    for (const Part& part : parts) reference = fmaxf(reference, part.lse);
    sum *= exp(earlier - reference);
    values = scaled(values, exp(earlier - reference));
#pragma unroll
    for (const Part& part : parts) {
      const float weight = exp(part.lse - reference);
      const float4 term = scaled(part.values, weight);
      sum += weight;
      values = {values.x + term.x, values.y + term.y, values.z + term.z, values.w + term.w};
    }
  }
  return {scaled(values, sum == 0 ? 0 : fast_reciprocal(sum)), reference + fast_log2(sum) * kLn2};
}

template <class Element>
__global__ void __launch_bounds__(kMostMergingWarps* kWarpSize) merge(const __grid_constant__ Params params) {
  __shared__ float4 warp_values[kMostMergingWarps][kWarpSize];
  __shared__ float warp_lse[kMostMergingWarps];

  const Packing& packing = params.work.packing;
  const Parts& parts = params.parts;
  const int pack = static_cast<int>(blockIdx.x) / packing.rows;
  const int row = static_cast<int>(blockIdx.x) % packing.rows;
  const int strand_index = pack * packing.strands + row / packing.strand_rows;
  const Strand strand = packing.strand(strand_index);
  const int column = blockIdx.y * kMergedColumns + 4 * lane_index();
  const int warp = warp_index();
  const int warps = blockDim.x / kWarpSize;

  await_previous_kernel();
  admit_next_kernel();
  const Range crews = parts.crews[strand_index / params.crews.size];
  if (crews.end - crews.begin == 1) return;

  Part part = merged(warp, warps, crews.end - crews.begin, [&](int i) {
    const int64_t index = parts.index(params.crews, crews.begin + i, i == 0, strand_index % params.crews.size,
                                      row - strand.first_row);
    const float* values = parts.values + index * parts.pitch + lesser(column, parts.pitch - 4);
    return Part{*reinterpret_cast<const float4*>(values), parts.lse[index]};
  });
  warp_values[warp][lane_index()] = part.values;
  if (lane_index() == 0) warp_lse[warp] = part.lse;
  __syncthreads();
  if (warp != 0) return;
  part = merged(0, 1, warps, [&](int i) { return Part{warp_values[i][lane_index()], warp_lse[i]}; });

  const int head = packing.head(strand, row);
  const int query = packing.query(row);
  const HeadRows rows = params.out.head(strand.batch, head);
  auto* out = reinterpret_cast<Element*>(rows.data + query * rows.token_stride);
  const float values[] = {part.values.x, part.values.y, part.values.z, part.values.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (column + i < rows.size) out[column + i] = Element(values[i]);
  }
  if (column == 0) params.lse.at(strand.batch, head, query) = part.lse;
}

}  // namespace tilesieve::attention::decode
