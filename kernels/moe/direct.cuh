// The whole layer for a few tokens, in two kernels that take each route by itself. Nothing is sorted, and a
// block has whole sums, so none waits for a plan or joins another. docs/expert-kernels.md says more.
#pragma once

#include "common/overlap.cuh"
#include "moe/activation.cuh"
#include "moe/quantize.cuh"
#include "moe/strip_stream.cuh"

namespace tilesieve::moe {

// A twin's sums from each warp of a block.
struct alignas(float2) PartialSums {
  float sums[kMostDirectWarps][kStripTwins][2];

  TS_DEVICE void put(float2 twin) {
    if (lane_index() % 4 == 0) reinterpret_cast<float2*>(sums)[threadIdx.x / 4] = twin;
  }

  // Of a strip whose parts neighbouring warps have.
  TS_DEVICE float total(int first_warp, int parts, int twin, int side) const {
    float sum = 0;
#pragma unroll
    for (int part = 0; part < kMostDirectParts; ++part)
      sum += part < parts ? sums[first_warp + part][twin][side] : 0;
    return sum;
  }
};

// A block takes one band of one route: the gate and up rows of the 32 channels that share a scale.
__global__ void __launch_bounds__(kMostDirectWarps* kWarpSize)
    direct_gate_up(const __grid_constant__ DirectParams params) {
  extern __shared__ Octet staged[];
  __shared__ PartialSums partial;
  __shared__ float3 factors;  // kept for the end, since registers are short
  const int route = blockIdx.y;
  const int token = route / params.top_k;
  const int warp = warp_index();
  const Divisor& parts = params.gate_up.parts;
  const auto given = [&](int octet) {
    return octet * kOctetColumns < params.hidden ? load_octet(params.x, token, octet * kOctetColumns)
                                                 : Octet{};
  };

  await_previous_kernel();
  admit_next_kernel();
  Octet next = given(threadIdx.x);  // else it would queue behind the weights
  const int expert = uniform(params.routes.expert(token, route % params.top_k));
  if (expert < 0) return;
  const bool quantizes = params.input_scales.data != nullptr;
  const float input_scale = quantizes ? params.input_scales[expert] : 0;
  const float3 own_factors = {params.gate_up_alphas[0][expert], params.gate_up_alphas[1][expert],
                              quantizes ? params.inner_scales[expert] : 0};
  StripStream strip(params.gate_up, expert, blockIdx.x * kBandStrips + warp / parts, warp % parts);

  const int octets = params.gate_up.padded_columns() / kOctetColumns;
#pragma unroll 1
  for (int first = warp * kWarpSize; first < octets; first += blockDim.x) {
    const Octet octet = next;
    next = given(first + blockDim.x + lane_index());
    const Octet operand = quantizes ? BlockQuantizer(block_peak(octet), input_scale).rounded(octet) : octet;
    if (first + lane_index() < octets) staged[first + lane_index()] = operand;
  }
  if (threadIdx.x == 0) factors = own_factors;
  __syncthreads();
  partial.put(strip.times(reinterpret_cast<const BFloat16Bits*>(staged)));
  __syncthreads();

  if (warp > 0) return;
  const int channel = lane_index();
  const auto side = [&](int index, float alpha) {
    const float sum = partial.total(channel / kStripTwins * parts, parts, channel % kStripTwins, index);
    return BFloat16{alpha * kWeightShortfall * sum};
  };
  const auto [gate_alpha, up_alpha, inner_scale] = factors;
  BFloat16 value = activated(side(0, gate_alpha), side(1, up_alpha), params.activation);
  if (quantizes)
    value = BlockQuantizer(lane_max<kWarpSize>(fmaxf(fabsf(value), 0)), inner_scale).rounded(value);
  params.inner_row(route)[blockIdx.x * kBlockColumns + channel] = __bfloat16_as_ushort(value);
}

// A block takes one strip for all of a token's routes, and adds them up. A warp has one part of one route,
// and fetches its weights while the kernel ahead still runs.
__global__ void __launch_bounds__(kMostDirectWarps* kWarpSize)
    direct_down(const __grid_constant__ DirectParams params) {
  __shared__ PartialSums partial;
  __shared__ float2 factors[kMostDirectWarps];  // a route's alpha and its weight
  __shared__ float terms[kMostDirectWarps][2 * kStripTwins];
  const int token = blockIdx.y;
  const int warp = warp_index();
  const Divisor& parts = params.down.parts;
  const int choice = warp / parts;

  const int expert = uniform(params.routes.expert(token, choice));
  float2 twin = {};
  if (expert >= 0) {
    const float2 own_factors = {params.down_alphas[expert], params.route_weights.at(token, choice)};
    StripStream strip(params.down, expert, blockIdx.x, warp % parts);
    if (lane_index() == 0) factors[warp] = own_factors;
    await_previous_kernel();
    admit_next_kernel();
    twin = strip.times(params.inner_row(token * params.top_k + choice));
  } else {
    if (lane_index() == 0) factors[warp] = {};
    await_previous_kernel();
  }
  partial.put(twin);
  __syncthreads();

  const int row = threadIdx.x % (2 * kStripTwins);
  if (const int route = threadIdx.x / (2 * kStripTwins); route < params.top_k) {
    const auto [alpha, weight] = factors[route * parts];
    const float sum = partial.total(route * parts, parts, row / 2, row % 2);
    terms[route][row] = __hmul_rn(BFloat16{alpha * kWeightShortfall * sum}, BFloat16{weight});
  }
  __syncthreads();

  const int column = row_in_panel(blockIdx.x, row / 2, row % 2);
  if (threadIdx.x != row || column >= params.hidden) return;
  constexpr int kTermsAtOnce = 8;
  float total = 0;
#pragma unroll 1
  for (int first = 0; first < params.top_k; first += kTermsAtOnce) {
#pragma unroll
    for (int route = first; route < first + kTermsAtOnce; ++route)
      total += route < params.top_k ? terms[route][row] : 0;
  }
  params.out[int64_t{token} * params.hidden + column] = __bfloat16_as_ushort(BFloat16{total});
}

}  // namespace tilesieve::moe
