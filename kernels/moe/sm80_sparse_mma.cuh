// mma.sp: a warp's strips of weights times groups of tokens, both by way of registers.
#pragma once

#include <cuda/std/utility>

#include "moe/dequantize.cuh"

namespace tilesieve::moe {

TS_DEVICE uint4 load_block(TokenGroup& group, int block) {
  const uint32_t lane = lane_index();
  uint4 columns;
  asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(columns.x), "=r"(columns.y), "=r"(columns.z), "=r"(columns.w)
               : "r"(shared_address(group.chunk(lane % kGroupRows, 4 * block + lane / kGroupRows)))
               : "memory");
  return columns;
}

template <int kSelector>
TS_DEVICE void add_sparse_product(float* sums, const SparseFragment& weights, uint4 tokens) {
  const auto& [a, b, c, d] = weights.pairs;
  asm("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a), "r"(b), "r"(c), "r"(d), "r"(tokens.x), "r"(tokens.y), "r"(tokens.z), "r"(tokens.w),
        "r"(weights.metadata), "n"(kSelector));
}

// Calls use<kBlock>() for the blocks of a step, since the selector must be a constant.
TS_DEVICE void for_each_block(auto use) {
  [&]<int... kBlocks>(cuda::std::integer_sequence<int, kBlocks...>) {
    (use.template operator()<kBlocks>(), ...);
  }(cuda::std::make_integer_sequence<int, kStepBlocks>{});
}

class DequantizingWarp {
 public:
  TS_DEVICE explicit DequantizingWarp(int strip) : place_(strip) {}

  // Adds one step, for the first kTokens tokens. Each load of tokens serves all the warp's strips.
  template <int kTokens, class Sums, int kBands, int kWidth>
  TS_DEVICE void multiply(Sums (&sums)[kBands], Stage<kWidth>& stage) const {
    PackedStrip strips[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band) strips[band] = {stage, place_, band};
    const auto add_block = [&]<int kBlock>() {
      SparseFragment weights[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band) weights[band] = strips[band].fragment(kBlock);
#pragma unroll
      for (int group = 0; group < kTokens / kGroupRows; ++group) {
        const uint4 columns = load_block(stage.tokens[group], kBlock);
#pragma unroll
        for (int band = 0; band < kBands; ++band)
          add_sparse_product<kBlock % 2>(&sums[band](group, 0, 0), weights[band], columns);
      }
    };
    for_each_block(add_block);
  }

 private:
  LanePlace place_;
};

}  // namespace tilesieve::moe
