// Copies each token to its experts' rows, through NVFP4 if asked. A token is read once, and quantised again
// only for an expert with another global scale.
#pragma once

#include "common/overlap.cuh"
#include "moe/prefetch.cuh"
#include "moe/quantize.cuh"
#include "moe/router.cuh"

namespace tilesieve::moe {

// The block takes the head of an equal share of all routes' weights, much as a product's block will.
TS_DEVICE void prefetch_weights(const Lookahead& lookahead, const Ranking& ranking, uint32_t block) {
  const PackedMatrix& weights = lookahead.weights;
  const uint32_t expert_steps = weights.panels * weights.steps;
  const uint32_t share = ceil_div<uint32_t>(ranking.routes.count() * expert_steps, lookahead.blocks);
  const uint32_t step = block * share + threadIdx.x;
  const int route = step / expert_steps;
  const bool wanted =
      threadIdx.x < lesser<uint32_t>(share, lookahead.steps) && route < ranking.routes.count();
  await_previous_kernel();
  admit_next_kernel();
  const int expert = wanted ? ranking.routes.expert(route / ranking.top_k, route % ranking.top_k) : -1;
  if (expert >= 0) prefetch_steps(weights, weights.index(expert, 0, step % expert_steps), 1);
}

// What a lane has of a token, ready to be stored in any row. The whole warp must make it.
template <class Group>
struct Piece;

template <>
struct Piece<TokenGroup> {
  Octet chunk;

  TS_DEVICE Piece(const Octet& octet, bool quantizes, float global_scale)
      : chunk(exchanged(quantizes ? BlockQuantizer(block_peak(octet), global_scale).rounded(octet) : octet)) {
  }

  TS_DEVICE void store(const TokenOperand& out, int row, int column, bool wanted) const {
    TokenChunk* home = out.chunk(row, column, lane_index() % 2);
    if (wanted) store_octet(home, chunk);
  }
};

template <>
struct Piece<CodedGroup> {
  CodedOctet coded;

  TS_DEVICE Piece(const Octet& octet, bool /*always quantises*/, float global_scale)
      : coded(BlockQuantizer(block_peak(octet), global_scale).coded(octet)) {}

  TS_DEVICE void store(const TokenOperand& out, int row, int column, bool wanted) const {
    if (wanted) store_coded(out, row, column, coded);
  }
};

// With kPlans, each block first ranks its own token's routes. For a few tokens that beats another kernel.
template <class Group, bool kPlans>
__global__ void __launch_bounds__(kPassThreads) gather(const __grid_constant__ GatherParams params) {
  const Ranking& ranking = params.plan.ranking;
  const Routes& routes = ranking.routes;
  const int block = blockIdx.x;
  const int token = block / params.parts;
  const int column = block % params.parts * params.span + threadIdx.x * kOctetColumns;
  constexpr int kRoutesAtOnce = 4;
  const bool quantizes = params.scales.data != nullptr;
  const bool in_a_step = column < ceil_div(params.columns, kStepColumns) * kStepColumns;
  const bool has_columns = threadIdx.x * kOctetColumns < params.span;

  if (kPlans && token >= routes.tokens) {
    return prefetch_weights(params.lookahead, ranking, block - routes.tokens * params.parts);
  }
  const Router router(kPlans ? routes.experts : 0);
  await_previous_kernel();
  admit_next_kernel();
  const Octet octet = has_columns && column < params.columns ? load_octet(params.x, token, column) : Octet{};

  // Each lane looks up one of the token's routes.
  for (int first = 0; first == 0 || first < routes.top_k; first += kWarpSize) {
    const int choices = lesser(routes.top_k - first, kWarpSize);
    const bool has_route = lane_index() < choices;
    const int expert = has_route ? routes.expert(token, first + lane_index()) : -1;
    int* planned_row = params.plan.route_rows + (token * routes.top_k + first + lane_index());
    if constexpr (kPlans) router.count(ranking, 0, routes.count(), token * routes.top_k);
    const float lane_scale = quantizes && expert >= 0 ? params.scales[expert] : 0;
    int lane_row = kNoRow;
    if constexpr (kPlans) {
      router.lay_out(params.plan.list, params.plan.joins);
      lane_row = router.row_in_warp(expert);
      if (has_route && column < kWarpSize * kOctetColumns) *planned_row = lane_row;
    } else if (has_route) {
      lane_row = *planned_row;
    }

    // One round for each distinct scale.
    for (uint32_t left = __ballot_sync(kAllLanes, has_columns && lane_row != kNoRow); left != 0;) {
      const uint32_t scale_bits = __shfl_sync(kAllLanes, __float_as_uint(lane_scale), __ffs(left) - 1);
      const uint32_t alike = left & __ballot_sync(kAllLanes, __float_as_uint(lane_scale) == scale_bits);
      left &= ~alike;
      const Piece<Group> piece(octet, quantizes, __uint_as_float(scale_bits));
      for (int base = 0; base < choices; base += kRoutesAtOnce) {
#pragma unroll
        for (int choice = base; choice < base + kRoutesAtOnce; ++choice) {
          piece.store(params.out, __shfl_sync(kAllLanes, lane_row, choice), column,
                      in_a_step && (alike >> choice & 1) != 0);
        }
      }
    }
    if constexpr (kPlans) break;  // kMostChoicesRoutedInGather
  }
}

}  // namespace tilesieve::moe
