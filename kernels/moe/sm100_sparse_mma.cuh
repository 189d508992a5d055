// tcgen05.mma.sp: one thread starts the product of half a panel and a tile, whose sums stay in tensor memory.
#pragma once

#include "common/sm90_sync.cuh"
#include "moe/join.cuh"
#include "moe/sm100_operands.h"

namespace tilesieve::moe {

// Around a barrier, these extend its order to tensor memory. CCCL's wrappers of tcgen05 lack sm_103.
TS_DEVICE void fence_before_arriving() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
TS_DEVICE void fence_after_waiting() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

// The whole warp calls it. The copies and the products run in the order in which they are issued.
template <int kWidth>
TS_DEVICE void start_step(const Sm100Operands<kWidth>& operands, uint32_t instruction, bool accumulate) {
  if (elected()) {
    PositionsCopy::copy(operands.positions().from, operands.positions().to);
    ScalesCopy::copy(operands.token_scales().from, operands.token_scales().to);
#pragma unroll
    for (int half = 0; half < kPanelHalves; ++half)
      ScalesCopy::copy(operands.weight_scales(half).from, operands.weight_scales(half).to);
  }
#pragma unroll
  for (int half = 0; half < kPanelHalves; ++half) {
    const auto [weights, tokens, sums, positions, weight_scales, token_scales] = operands.product(half);
    Sm100Atom<kWidth>::fma(weights, tokens, sums, accumulate, uint64_t{instruction} << 32, weight_scales,
                           token_scales, positions);
  }
}

// The tensor cores arrive on the barrier once they have done all that this warp has started.
TS_DEVICE void arrive_when_done(Barrier& barrier) {
  if (elected()) {
    asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(
                     shared_address(&barrier))
                 : "memory");
  }
}

inline constexpr int kTokensLoaded = 2 * kGroupRows;

// Into the registers in which the other back ends' instructions leave them.
template <int kWidth, int kTokens>
TS_DEVICE void load_sums(BandSums<kTokens> (&sums)[kHalfBands], uint32_t tensor_base, int strip) {
  uint32_t bits[kHalfBands][kTokens / 2];
#pragma unroll
  for (int band = 0; band < kHalfBands; ++band) {
#pragma unroll
    for (int token = 0; token < kTokens; token += kTokensLoaded) {
      uint32_t* to = &bits[band][token / 2];
      SumsLoad::copy(Sm100Operands<kWidth>::sums(tensor_base, strip + band * kBandStrips, token), to[0],
                     to[1], to[2], to[3], to[4], to[5], to[6], to[7]);
    }
  }
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
#pragma unroll
  for (int band = 0; band < kHalfBands; ++band) {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      asm volatile("" : "+r"(bits[band][i]));  // no use may move ahead of the wait
      sums[band].values[i] = __uint_as_float(bits[band][i]);
    }
  }
}

}  // namespace tilesieve::moe
