// That every plan of a norm covers its rows within the GPU's limits, and that the driver accepts its
// launches.
#include <set>

#include "fake_gpu.h"
#include "norm/gpu_plan.h"
#include "norm/variants.h"
#include "runtime/tensor.h"
#include "tilesieve/norm.h"

namespace tilesieve::norm {
namespace {

using enum ElementType;
using enum Pass;

constexpr Chip kHopper = {90, 132, runtime::max_shared_bytes(90)};

std::vector<Operator> every_operator() {
  std::vector<Operator> all;
  for (const ElementType type : {kBFloat16, kFloat32}) {
    for (const bool partnered : {false, true}) {
      for (const Pass pass : {kRmsForward, kRmsBackward, kPolyForward, kPolyBackward})
        all.push_back({pass, type, type, partnered});
      all.push_back({kRmsBackward, type, type, partnered, false, true});
    }
  }
  return all;
}

std::vector<int> widths() {
  std::vector<int> all = {1 << 24};
  for (int width = 1; width <= 600'000; width += width / 16 + 1) all.push_back(width);
  for (int width = 32; width <= 1 << 19; width *= 2) all.insert(all.end(), {width, width + 1});
  return all;
}

void expect_within_limits(const Plan& plan, int rows, int width, const Chip& chip) {
  EXPECT_GE(plan.padded_width(), width);
  EXPECT_EQ(plan.threads() % 32, 0);
  EXPECT_LE(plan.threads(), 32 * kMostBlockWarps);
  EXPECT_LE(plan.threads() * plan.shape.registers, 64 << 10);
  EXPECT_LE(plan.shared_bytes + kMostStaticBytes, chip.shared_bytes);
  EXPECT_LE(plan.team_blocks, chip.compute_capability >= 90 ? kMostClusterBlocks : 1);
  EXPECT_GE(plan.shape.stages, 1);
  EXPECT_GE(plan.groups, 1);
  EXPECT_LT(int64_t{plan.groups - 1} * plan.block_teams, rows) << "a block would leave its terms unwritten";
  EXPECT_LE(rows + (plan.shape.stages + 1) * int64_t{plan.groups} * plan.block_teams, kIntMax);
  if (plan.team_blocks > 1) {
    EXPECT_GE(plan.threads(), plan.team_blocks * kMostSums) << "one thread sends each sum to each block";
  }
}

TEST(NormPlan, StaysWithinTheLimitsOfEveryGpu) {
  for (const int capability : {80, 89, 90, 120}) {
    const Chip chip = {capability, 108, runtime::max_shared_bytes(capability)};
    for (const Operator& op : every_operator()) {
      for (const int width : widths()) {
        for (const int rows : {1, 131, 5000, kIntMax - (1 << 24)}) {
          expect_within_limits(make_plan(op, rows, width, 16, chip), rows, width, chip);
          ASSERT_FALSE(HasFailure()) << rows << " x " << width << " on sm_" << capability;
        }
      }
    }
  }
}

TEST(NormPlan, ARowIsSharedOutAlikeHoweverManyThereAre) {
  for (const Operator& op : every_operator()) {
    for (const int width : widths()) {
      const auto team = [&](int rows) {
        const Plan plan = make_plan(op, rows, width, 16, kHopper);
        return std::tuple(plan.shape, plan.team_warps, plan.team_blocks, plan.segments);
      };
      ASSERT_EQ(team(1), team(100'000)) << width;
    }
  }
}

TEST(NormPlan, HopperReadsSixteenBitRowsOnceAndWithFewKernels) {
  for (const Operator& op : every_operator()) {
    if (op.element != kBFloat16) continue;
    std::set<TeamShape> shapes;
    for (int width = 8; width <= 262'144; width += 8)
      shapes.insert(make_plan(op, 1, width, 16, kHopper).shape);
    EXPECT_LE(shapes.size(), 14);
    for (const TeamShape& shape : shapes) EXPECT_NE(shape.reach, Reach::kStreamed);
  }
}

TEST(NormPlan, PiecesAreAsWideAsEveryAlignmentAllows) {
  alignas(16) static char memory[32];
  const auto piece = [](Pass pass, ElementType parameter, auto change) {
    Params params = {.width = 64, .x = {memory, 128}, .result = {memory, 128}, .weight = memory};
    change(params);
    return widest_piece({pass, kBFloat16, parameter}, params);
  };
  EXPECT_EQ(piece(kRmsForward, kBFloat16, [](Params&) {}), 16);
  EXPECT_EQ(piece(kRmsForward, kBFloat16, [](Params& p) { p.width = 60; }), 8);
  EXPECT_EQ(piece(kRmsForward, kBFloat16, [](Params& p) { p.result.outer_stride = -132; }), 4);
  EXPECT_EQ(piece(kRmsForward, kBFloat16, [](Params& p) { p.x.inner_strides[1] = 130; }), 2);
  EXPECT_EQ(piece(kRmsForward, kBFloat16, [](Params& p) { p.partner.data = memory + 8; }), 8);
  EXPECT_EQ(piece(kRmsForward, kBFloat16, [](Params& p) { p.weight = memory + 8; }), 8);
  EXPECT_EQ(piece(kRmsForward, kFloat32, [](Params& p) { p.weight = memory + 8; }), 4);
  EXPECT_EQ(piece(kPolyForward, kBFloat16, [](Params& p) { p.weight = memory + 2; }), 16);
}

// NOLINTNEXTLINE(misc-multiple-inheritance): how GoogleTest gives a fixture parameters
class NormLaunch : public FakeGpu, public testing::WithParamInterface<int> {
 protected:
  // No kernel runs, so nothing is behind the addresses.
  Tensor tensor(std::span<std::int64_t> sizes) {
    return {memory,
            {kDLCUDA, GetParam()},
            static_cast<int>(sizes.size()),
            runtime::data_type(kBFloat16),
            sizes.data()};
  }

  alignas(16) char memory[16] = {};
  std::vector<fake_cuda::Launch>& launches = fake_cuda::state().launches;
};

INSTANTIATE_TEST_SUITE_P(Gpus, NormLaunch, testing::Values(fake_cuda::kHopper, fake_cuda::kAmpere));

TEST_P(NormLaunch, ParameterGradientsAreWrittenEvenWithNoRows) {
  for (const auto& [rows, width] : {std::pair{0, 7}, {1, 1}, {5000, 128}, {300, 262'144}, {3, 1 << 24}}) {
    std::int64_t sizes[] = {rows, width, 3, 1};
    const Tensor x = tensor({sizes, 2});
    const Tensor weight = tensor({sizes + 1, 1});
    const Tensor three = tensor({sizes + 2, 1});
    const Tensor one = tensor({sizes + 3, 1});
    launches.clear();
    rms_norm_backward({x, weight}, {x, x, x, weight}, {memory, rms_norm_backward_workspace(x)}, nullptr);
    EXPECT_EQ(launches.size(), rows == 0 ? 1 : 2);
    poly_norm_backward({x, x, three, one}, {x, x, x, three, one}, {memory, poly_norm_backward_workspace(x)},
                       nullptr);
    EXPECT_THAT(launches.back().cubin, testing::HasSubstr("sum_terms"));
  }
}

TEST_P(NormLaunch, BlocksThatStayToTheEndAllRunAtOnce) {
  std::int64_t sizes[] = {1000, 131'072};
  const Tensor x = tensor(sizes);
  const Tensor weight = tensor({sizes + 1, 1});
  rms_norm_backward({x, weight}, {x, std::nullopt, x, weight}, {memory, rms_norm_backward_workspace(x)},
                    nullptr);
  const int sms =
      GetParam() == fake_cuda::kHopper ? fake_cuda::kClusterSms : runtime::device(GetParam()).sm_count;
  EXPECT_EQ(launches.front().config.gridDimX, sms);
}

}  // namespace
}  // namespace tilesieve::norm
