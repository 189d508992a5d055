// Block-scaled mma.sp: a warp's strips of weights times groups of tokens, all in FP4 and a step at a time.
#pragma once

#include "common/warp.cuh"
#include "moe/sm120_twin.h"

namespace tilesieve::moe {

struct HardwareInstruction {
  TS_DEVICE static float4 add(float4 sums, WeightFragment weights, TokenFragment tokens) {
    auto& [w, x, y, z] = sums;
    const auto& [a0, a1, a2, a3] = weights.codes;
    const auto& [b0, b1, b2, b3] = tokens.codes;
    Sm120Atom::fma(w, x, y, z, a0, a1, a2, a3, b0, b1, b2, b3, w, x, y, z, weights.positions, weights.scales,
                   tokens.scales);
    return sums;
  }
};

struct TwinInstruction {
  __device__ __noinline__ static float4 add(float4 sums, WeightFragment weights, TokenFragment tokens) {
    const Sm120Twin twin(
        [&](int lane, auto pick) { return __shfl_sync(kAllLanes, pick(weights, tokens), lane); });
    const auto product = [&](int sum) { return twin.product(lane_index(), sum); };
    return {sums.x + product(0), sums.y + product(1), sums.z + product(2), sums.w + product(3)};
  }
};

template <class Instruction>
class NativeWarp {
 public:
  TS_DEVICE explicit NativeWarp(int strip) : strip_(strip) {
    __builtin_assume(strip_ / kBandStrips % kHalfBands == 0);
  }

  // Adds one step, for the first kTokens tokens. Each load of tokens serves all the warp's strips.
  template <int kTokens, class Sums, int kBands, int kWidth>
  TS_DEVICE void multiply(Sums (&sums)[kBands], NativeStage<kWidth>& stage) const {
    WeightFragment weights[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band)
      weights[band] = weight_fragment(stage, strip_ | band * kBandStrips, lane_index());
#pragma unroll
    for (int group = 0; group < kTokens / kGroupRows; ++group) {
      const TokenFragment tokens = token_fragment(stage, group, lane_index());
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        auto& four = reinterpret_cast<float4&>(sums[band](group, 0, 0));
        four = Instruction::add(four, weights[band], tokens);
      }
    }
  }

 private:
  uint32_t strip_;
};

}  // namespace tilesieve::moe
