// Which heads the warp-level attention kernels have room for.
#include "attention/warp_plan.h"

#include <gtest/gtest.h>

namespace tilesieve::attention::warp {
namespace {

constexpr int kWidestHead = 576;

runtime::Device gpu(int compute_capability) {
  return {.compute_capability = compute_capability,
          .sm_count = 100,
          .l2_bytes = 40 << 20,
          .max_shared_bytes = runtime::max_shared_bytes(compute_capability)};
}

Plan plan_for(const Demand& demand, const runtime::Device& device) {
  Tokens tokens = {.batch = 2, .heads = 4, .own_length = 1000, .other_length = 1000};
  tokens.grid.axes[0] = {1000, 300, 1, 1, false};
  return make_plan(demand, tokens, device);
}

void expect_every_size_to_fit(ElementType element, const runtime::Device& device) {
  for (const Sweep sweep : {Sweep::kForward, Sweep::kQueryGradient, Sweep::kKeyGradient}) {
    for (const MaskKind mask : {MaskKind::kIntervals, MaskKind::kNeighborhood}) {
      for (int head_size = kWidestHead; head_size > 0; head_size -= 13) {
        for (int value_size = kWidestHead; value_size > 0; value_size -= 13) {
          ASSERT_LE(plan_for({sweep, element, head_size, value_size, mask}, device).shared_bytes,
                    device.max_shared_bytes)
              << head_size << '/' << value_size;
        }
      }
    }
  }
}

TEST(WarpPlan, SixteenBitHeadsFitOnEveryGpu) {
  for (const int compute_capability : {80, 89, 90})
    expect_every_size_to_fit(ElementType::kBFloat16, gpu(compute_capability));
}

TEST(WarpPlan, Float32HeadsFitOnHopper) { expect_every_size_to_fit(ElementType::kFloat32, gpu(90)); }

TEST(WarpPlan, OnlyGpusWithMuchSharedMemorySumDq) {
  const Demand demand = {Sweep::kKeyGradient, ElementType::kBFloat16, 128, 128, MaskKind::kCausal};
  for (const int capability : {80, 86, 89, 90, 100, 120}) {
    EXPECT_EQ(can_sum_dq(demand, gpu(capability).max_shared_bytes),
              capability == 80 || capability == 90 || capability == 100)
        << capability;
  }
}

TEST(WarpPlan, TheSecondBufferGoesOnlyWhenItMust) {
  Demand demand = {Sweep::kKeyGradient, ElementType::kBFloat16, kWidestHead, kWidestHead, MaskKind::kCausal};
  EXPECT_FALSE(plan_for(demand, gpu(90)).variant.shape.one_buffer);
  EXPECT_TRUE(plan_for(demand, gpu(89)).variant.shape.one_buffer);
  demand.element = ElementType::kFloat32;
  EXPECT_TRUE(plan_for(demand, gpu(90)).variant.shape.one_buffer);
  EXPECT_THROW(plan_for(demand, gpu(89)), Unsupported);
}

}  // namespace
}  // namespace tilesieve::attention::warp
