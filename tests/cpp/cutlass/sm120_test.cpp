// That sm_120's instruction, as CuTe's traits describe it, makes the right sums of the fragments that we
// load.
#include <gtest/gtest.h>

#pragma GCC diagnostic push  // CuTe turns a warning into an error, and leaves it so
#include <cute/tensor.hpp>
#pragma GCC diagnostic pop

#include <array>

#include "moe/sm120_twin.h"
#include "native_step.h"

namespace tilesieve::moe::fixtures {
namespace {

struct Warp {
  std::array<WeightFragment, 32> weights;
  std::array<TokenFragment, 32> tokens;

  template <int kWidth>
  Warp(NativeStage<kWidth>& stage, int strip, int group) {
    for (int lane = 0; lane < 32; ++lane) {
      weights[lane] = weight_fragment(stage, strip, lane);
      tokens[lane] = token_fragment(stage, group, lane);
    }
  }

  float product(int lane, int index) const {
    return Sm120Twin([&](int from, auto pick) { return pick(weights[from], tokens[from]); })
        .product(lane, index);
  }
};

template <int kWidth>
int wrong_sums(const NativeStep<kWidth>& step, const Warp& warp, int strip, int group) {
  int wrong = 0;
  for (int i = 0; i < 32 * 4; ++i)
    wrong += warp.product(i / 4, i % 4) == step.lane_sum(strip, group, i / 4, i % 4) ? 0 : 1;
  return wrong;
}

template <int kWidth>
void expect_right_sums(int panel, int number) {
  const NativeStep<kWidth> step(panel, number);
  for (int strip = 0; strip < kPanelStrips; ++strip) {
    for (int group = 0; group < kWidth / kGroupRows; ++group)
      ASSERT_EQ(wrong_sums(step, {*step.stage, strip, group}, strip, group), 0) << strip << ' ' << group;
  }
}

TEST(MoeSm120, EveryLaneGetsTheSumsThatTheEpilogueExpects) { expect_right_sums<128>(0, 0); }

TEST(MoeSm120, PaddingAddsNothing) { expect_right_sums<16>(1, 1); }

TEST(MoeSm120, TheTwinReadsEveryOperand) {
  const NativeStep<16> step(0, 0);
  const auto wrong_after = [&](auto spoil) {
    Warp warp(*step.stage, 0, 0);
    spoil(warp);
    return wrong_sums(step, warp, 0, 0);
  };
  EXPECT_GT(wrong_after([](Warp& warp) { std::swap(warp.weights[5].codes[1], warp.weights[5].codes[2]); }),
            0);
  EXPECT_GT(wrong_after([](Warp& warp) { warp.weights[6].positions = warp.weights[4].positions; }), 0);
  EXPECT_GT(wrong_after([](Warp& warp) { warp.weights[5].scales = warp.weights[4].scales; }), 0);
  EXPECT_GT(wrong_after([](Warp& warp) { std::swap(warp.tokens[7].codes[0], warp.tokens[7].codes[3]); }), 0);
  EXPECT_GT(wrong_after([](Warp& warp) { warp.tokens[8].scales = warp.tokens[4].scales; }), 0);
}

// The hardware may take a scale from any lane that the traits say holds it, and the twin asks only the first.
TEST(MoeSm120, LanesThatShareAScaleAllHaveIt) {
  using Traits = cute::MMA_Traits<Sm120Atom>;
  const NativeStep<16> step(0, 0);
  const Warp warp(*step.stage, 3, 1);
  for (int a = 0; a < 32; ++a) {
    for (int b = 0; b < 32; ++b) {
      EXPECT_EQ(warp.weights[a].scales == warp.weights[b].scales,
                Traits::SFALayout{}(a, 0) == Traits::SFALayout{}(b, 0));
      EXPECT_EQ(warp.tokens[a].scales == warp.tokens[b].scales,
                Traits::SFBLayout{}(a, 0) == Traits::SFBLayout{}(b, 0));
    }
  }
}

TEST(MoeSm120, TheTwinKnowsEveryScale) {
  const NativeStep<16> step(0, 0);
  Warp warp(*step.stage, 0, 0);
  const auto under = [&](uint32_t scale) {
    for (WeightFragment& weights : warp.weights) weights.scales = scale * 0x01010101;
    return warp.product(0, 0);
  };
  const double unit = under(0x38);
  ASSERT_NE(unit, 0);
  for (int scale = 0; scale <= kLargestScale; ++scale)
    EXPECT_EQ(under(scale), unit * scale_value(scale)) << scale;
}

}  // namespace
}  // namespace tilesieve::moe::fixtures
