// Copies each token to its experts' rows, through NVFP4 if asked. A token is read once, and quantised again
// only for an expert with another global scale.
#pragma once

#include "common/overlap.cuh"
#include "moe/quantize.cuh"
#include "moe/router.cuh"

namespace tilesieve::moe {

// With kPlans, each block first ranks its own token's routes. For a few tokens that beats another kernel.
template <bool kPlans>
__global__ void __launch_bounds__(kPassThreads) gather(const __grid_constant__ GatherParams params) {
  const Ranking& ranking = params.plan.ranking;
  const Routes& routes = ranking.routes;
  const int token = blockIdx.x / params.parts;
  const int column = blockIdx.x % params.parts * kPassColumns + threadIdx.x * kOctetColumns;
  const bool quantizes = params.scales.data != nullptr;
  const auto scale_of = [&](int choice) {
    return quantizes && choice < routes.top_k ? params.scales[greater(routes.expert(token, choice), 0)] : 0;
  };

  await_previous_kernel();
  admit_next_kernel();
  const Octet octet = column < params.columns ? load_octet(params.x, token, column) : Octet{};
  float lane_scale = scale_of(lane_index());

  const int* rows = params.plan.route_rows + token * routes.top_k;
  if constexpr (kPlans) {
    __shared__ int own_rows[kMostChoicesRoutedInGather];
    const Router router(routes.experts);
    router.count_all(ranking, token);
    router.lay_out(params.plan.list, params.plan.joins);
    router.rank(ranking, token, [&](int route, int expert, int row) {
      own_rows[threadIdx.x] = expert < 0 ? kNoRow : row;
      if (column < kPassColumns) params.plan.route_rows[route] = own_rows[threadIdx.x];
    });
    __syncthreads();
    rows = own_rows;
  }

  const float peak = block_peak(octet);
  const bool in_a_step = column < ceil_div(params.columns, kStepColumns) * kStepColumns;
  Octet value = octet;
  float value_scale = __int_as_float(-1);  // NaN equals no scale
  for (int first = 0; first < routes.top_k; first += kWarpSize) {
    const int choices = lesser(routes.top_k - first, kWarpSize);
    const int lane_row = lane_index() < choices ? rows[first + lane_index()] : kNoRow;
    if (first > 0) lane_scale = scale_of(first + lane_index());
    for (int choice = 0; choice < choices; ++choice) {
      const int row = __shfl_sync(kAllLanes, lane_row, choice);
      const float scale = __shfl_sync(kAllLanes, lane_scale, choice);
      if (row == kNoRow) continue;
      if (quantizes && scale != value_scale) {
        value = BlockQuantizer(peak, scale).rounded(octet);
        value_scale = scale;
      }
      if (in_a_step) store_octet(params.out, row, column, value);
    }
  }
}

}  // namespace tilesieve::moe
