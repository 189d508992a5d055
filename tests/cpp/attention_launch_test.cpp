// Which GPU kernels a call launches, that the driver accepts them, and that tensor maps lead to the right
// tokens.
#include <set>

#include "attention/box_plan.h"
#include "attention/gpu.h"
#include "attention/hopper_maps.h"
#include "attention/warp_plan.h"
#include "fake_gpu.h"
#include "neighborhood_fixtures.h"
#include "runtime/device.h"
#include "runtime/tensor.h"

namespace tilesieve::attention {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr Neighborhood kSmallWindow = {{{56, 7}, {56, 7}}};
constexpr Neighborhood kLargeWindow = {{{80, 24}, {48, 24}, {30, 18}}};

// The fake driver runs no kernel, so nothing is behind the tensors' addresses.
class AttentionLaunch : public FakeGpu {
 protected:
  AttentionLaunch() { fake_cuda::state().static_shared_bytes = 0; }

  Operand operand(int tokens, int size) {
    const std::int64_t row = std::int64_t{kHeads} * size;
    return {storage_.data(), tokens * row, row, size, 1};
  }

  Problem on_grid(const Neighborhood& grid, int size, int gpu = fake_cuda::kHopper) {
    const Operand rows = operand(grid.tokens(), size);
    const Operand extra = operand(grid.extra_keys, size);
    return {.device = {kDLCUDA, gpu},
            .element = ElementType::kBFloat16,
            .batch = 2,
            .query_length = grid.tokens(),
            .key_length = grid.tokens(),
            .heads = kHeads,
            .kv_heads = kHeads,
            .head_size = size,
            .value_size = size,
            .scale = 1,
            .mask_kind = MaskKind::kNeighborhood,
            .q = rows,
            .k = rows,
            .v = rows,
            .neighborhood = grid,
            .extra_k = extra,
            .extra_v = extra};
  }

  // The sources of the kernels of both passes.
  std::vector<std::string> launched(const Problem& problem, bool deterministic = false) {
    const Results results = {problem.q, {storage_.data()}};
    const Gradients gradients = {problem.q,      {},      problem.q,     problem.k,
                                 problem.v,      nullptr, deterministic, problem.extra_k,
                                 problem.extra_v};
    fake_cuda::state().launches.clear();
    gpu::forward(problem, results, {storage_.data(), sizeof(storage_)}, nullptr);
    gpu::backward(problem, results, gradients, {storage_.data(), sizeof(storage_)}, nullptr);
    std::vector<std::string> sources;
    for (const auto& launch : fake_cuda::state().launches) sources.push_back(launch.cubin);
    return sources;
  }

  static constexpr int kHeads = 3;

 private:
  alignas(128) std::array<char, 1024> storage_{};
};

auto on_hopper() {
  return ElementsAre(HasSubstr("sm90_forward"), HasSubstr("delta"), HasSubstr("sm90_backward"));
}
auto on_warps() {
  return ElementsAre(HasSubstr("sm80_forward"), HasSubstr("sm80_backward"), HasSubstr("sm80_backward"));
}

TEST_F(AttentionLaunch, HopperTakesLargeWindowsThatItsCopyEngineCanFollow) {
  EXPECT_THAT(launched(on_grid(kLargeWindow, 128)), on_hopper());
  EXPECT_THAT(launched(on_grid({{{8192, 256, 1, 32}}}, 64)), on_hopper());
  EXPECT_THAT(launched(on_grid({{{8193, 256, 1, 32}}}, 64)), on_warps());
  EXPECT_THAT(launched(on_grid(kSmallWindow, 64)), on_warps());
  EXPECT_THAT(launched(on_grid(kLargeWindow, 76)), on_warps());
  EXPECT_THAT(launched(on_grid(kLargeWindow, 128, fake_cuda::kAmpere)), on_warps());
}

TEST_F(AttentionLaunch, ASmallBackwardPassIsTheWarpLevelOne) {
  EXPECT_THAT(launched(on_grid(kSmallWindow, 128)),
              ElementsAre(HasSubstr("sm90_forward"), HasSubstr("sm80_backward"), HasSubstr("sm80_backward")));
}

TEST_F(AttentionLaunch, EachGradientHasOneOwnerIfTheyMustRepeatOrHeadsAreWide) {
  const auto job = [](const std::string& kernel, const std::string& name) {
    return ::testing::AllOf(HasSubstr(kernel), HasSubstr("Job::" + name + ";"));
  };
  const auto in_three = [&](const std::string& forward, const std::string& kernel) {
    return ElementsAre(job(forward, "kForward"), HasSubstr("delta"), job(kernel, "kDq"), job(kernel, "kDk"),
                       job(kernel, "kDv"));
  };
  EXPECT_THAT(launched(on_grid(kLargeWindow, 128), true),
              ElementsAre(HasSubstr("sm90_forward"), HasSubstr("delta"), job("sm90_gradient", "kDq"),
                          job("sm90_gradient", "kDkv")));
  EXPECT_THAT(launched(on_grid(kLargeWindow, 256)), in_three("sm90_forward", "sm90_gradient"));
  EXPECT_THAT(launched(on_grid(kLargeWindow, 512)), in_three("sm90_wide", "sm90_wide"));
}

TEST_F(AttentionLaunch, WarpsSumDqUnlessItMustRepeatOrKeysAreFewOrUnaligned) {
  const auto causal = [&](int tokens) {
    Problem problem = on_grid({{{tokens, 1}}}, 128, fake_cuda::kAmpere);
    problem.mask_kind = MaskKind::kCausal;
    problem.mask = {tokens, tokens};
    return problem;
  };
  Problem problem = causal(257);
  EXPECT_THAT(launched(problem), ElementsAre(HasSubstr("sm80_forward"), HasSubstr("delta"),
                                             HasSubstr("sm80_backward"), HasSubstr("round")));
  EXPECT_THAT(launched(problem, true), on_warps());
  EXPECT_THAT(launched(causal(256)), on_warps());
  problem.v.channel_stride = 8;
  EXPECT_THAT(launched(problem), on_warps());
}

TEST(DqSquares, ARunHasOnePlaceForEachSumAndAWarpAddsToOneLine) {
  std::set<int> places;
  for (int query = 0; query < DqSquares::kQueries; ++query) {
    for (int channel = 0; channel < DqSquares::kChannels; ++channel) {
      const int place = DqSquares::offset(query, channel);
      const int lane = query % 8 * 4 + channel % 8 / 2;  // that holds it in an accumulator
      EXPECT_EQ(place, DqSquares::offset(query / 8 * 8, channel / 8 * 8 + channel % 2) + lane);
      EXPECT_EQ(place % 32, lane);
      places.insert(place);
    }
  }
  EXPECT_EQ(places.size(), DqSquares::kQueries * DqSquares::kChannels);
  EXPECT_EQ(*places.rbegin(), places.size() - 1);
}

TEST_F(AttentionLaunch, MultiplesOfEightAreReadInPlace) {
  for (int size = 8; size <= 128; size += 8) {
    EXPECT_THAT(launched(on_grid(kLargeWindow, size)), on_hopper()) << size;
    EXPECT_LE(gpu::forward_workspace(on_grid(kLargeWindow, size)), 256) << size;
  }
}

TEST_F(AttentionLaunch, TheForwardPassOverAlignedTensorsNeedsNextToNoScratch) {
  for (const Neighborhood& grid : {kSmallWindow, kLargeWindow})
    EXPECT_LE(gpu::forward_workspace(on_grid(grid, 128)), 256);
}

TEST_F(AttentionLaunch, VariedImagesShareAHandfulOfKernels) {
  testing::GridSource random(1);
  const auto below = [&](int end) { return random.between(0, end - 1); };
  std::set<std::string> kernels;
  for (int trial = 0; trial < 200; ++trial) {
    Neighborhood grid = {.extra_keys = below(2) * below(300)};
    for (int a = 0; a < 2; ++a) {
      const int window = 2 + below(30);
      const int dilation = 1 + below(3);
      grid.axes[a] = {window * dilation + below(60), window, 1 + below(window), dilation, below(2) == 0};
    }
    for (const std::string& source : launched(on_grid(grid, 64))) kernels.insert(source);
  }
  // Three each for narrow windows in one stage and in several, wide ones and Hopper, whose forward pass has
  // two more widths.
  EXPECT_LE(kernels.size(), 14);
}

TEST_F(AttentionLaunch, MovesRowsInTheLargestPiecesThatAllOperandsAllow) {
  const auto shape = [](int piece_bytes) {
    return ::testing::Each(HasSubstr("}, 2, " + std::to_string(piece_bytes) + ", "));
  };
  Problem problem = on_grid(kSmallWindow, 32);
  EXPECT_THAT(launched(problem), shape(16));
  EXPECT_THAT(launched(on_grid(kSmallWindow, 12)), shape(8));
  EXPECT_THAT(launched(on_grid(kSmallWindow, 7)), shape(2));
  problem.v.channel_stride = 8;
  EXPECT_THAT(launched(problem), shape(2));
}

TEST_F(AttentionLaunch, EverySlotOfABoxIsFetchedFromItsToken) {
  constexpr int kSize = 64;
  const Neighborhood grid = {.axes = {{22, 5, 1, 2}, {21, 6, 1, 3}, {5, 3}}, .extra_keys = 150};
  const Problem problem = on_grid(grid, kSize);
  const runtime::ContextGuard context(runtime::device(fake_cuda::kHopper));
  // Heads come first here, with gaps between the rows.
  const auto placed = [&](int tokens) {
    const std::int64_t token = 2 * kSize + 32;
    const std::int64_t head = token * tokens + 48;
    return hopper::Placed{.tokens = tokens,
                          .heads = kHeads,
                          .columns = kSize,
                          .rows = {problem.q.data, head * kHeads + 16, token, head}};
  };
  const hopper::PlacedKeys keys = {placed(grid.tokens()), placed(grid.extra_keys)};
  for (const Placement placement : {Placement::kFixed, Placement::kFloating}) {
    for (const int slots : {16, 128}) {
      const NeighborhoodParams params = plan_boxes(grid, 64, 128, placement);
      const auto tiling = NeighborhoodMask<64, 128>(params, 0, 0).keys();
      auto& encoded = fake_cuda::state().tensor_maps;
      encoded.clear();
      const GridMap map = hopper::GridMaps{problem, params}.of_keys(keys, slots);
      for (int number = 0; number < tiling.count() * 128; ++number) {
        const auto [which, point, plane] = map.locate(number / slots * slots, /*head=*/2, /*batch=*/1);
        const bool extra = which == &map.extra.map;
        const fake_cuda::TensorMap& axes = encoded.at(extra ? 1 : 0);
        std::uint64_t offset = plane * axes.strides[3];
        bool inside = std::cmp_less(plane, axes.extents[4]);
        for (unsigned a = 0, rest = number % slots; a < kGridAxes; rest /= axes.box[++a]) {
          const unsigned at = point.at[a] + rest % axes.box[a + 1];
          inside &= at < axes.extents[a + 1];
          offset += at * axes.strides[a];
        }
        const int token = tiling.token(number / 128, number % 128);
        ASSERT_EQ(inside, token >= 0) << number;
        const AlignedRows& rows = (extra ? keys.extra : keys.main).rows;
        const std::int64_t expected = rows.batch_stride + 2 * rows.head_stride +
                                      (extra ? token - grid.tokens() : token) * rows.token_stride;
        ASSERT_TRUE(!inside || std::cmp_equal(offset, expected)) << number;
      }
    }
  }
}

void expect_to_fit(const warp::Demand& demand, const Neighborhood& grid) {
  const runtime::Device ada = {.sm_count = 128, .l2_bytes = 72 << 20, .max_shared_bytes = 99 << 10};
  const warp::Plan plan = warp::make_plan(demand, {1, 1, grid.tokens(), grid.tokens(), {}, grid}, ada);
  const SweepShape& shape = plan.variant.shape;
  SCOPED_TRACE(plan.variant.spec().name);
  ASSERT_LE(plan.shared_bytes, ada.max_shared_bytes);
  ASSERT_TRUE(shape.head_size >= demand.head_size && shape.head_size % (16 * shape.slices) == 0);
  ASSERT_EQ(plan.walk.stage_rows % shape.fetched_rows(), 0);
  ASSERT_EQ(plan.shared_bytes, shape.shared_bytes(plan.walk.stage_rows));
  if (demand.mask != MaskKind::kNeighborhood) {
    ASSERT_TRUE(!shape.one_stage && kSweepMaskTile % plan.walk.stage_rows == 0 &&
                plan.walk.stage_rows % shape.chunk == 0);
  } else if (shape.one_stage) {
    ASSERT_TRUE(grid.extra_keys == 0 &&
                widest_span(grid, plan.walk.boxes, shape.own_side()) <= plan.walk.stage_rows);
  }
}

TEST(WarpLevelPlan, HeadsOfUpTo960BytesFitIn99Kilobytes) {
  for (const Sweep sweep : {Sweep::kForward, Sweep::kQueryGradient, Sweep::kKeyGradient}) {
    for (const ElementType element : {ElementType::kFloat16, ElementType::kFloat32}) {
      for (int size = 1; size * runtime::element_bytes(element) <= 960; ++size) {
        ASSERT_NO_FATAL_FAILURE(expect_to_fit({sweep, element, size, size, MaskKind::kCausal}, kSmallWindow));
        for (const Neighborhood& grid :
             {kSmallWindow, kLargeWindow, Neighborhood{{{9, 3}}, /*extra_keys=*/1}}) {
          ASSERT_NO_FATAL_FAILURE(expect_to_fit({sweep, element, size, size, MaskKind::kNeighborhood}, grid));
        }
      }
    }
  }
}

TEST(WarpLevelPlan, WiderHeadsAreRefusedWithTheirSizes) {
  const warp::Demand demand = {Sweep::kKeyGradient, ElementType::kFloat32, 1024, 512, MaskKind::kDense};
  EXPECT_THAT([&] { warp::variant_for(demand, 227 << 10); },
              throws<Unsupported>("1024", "512", "shared memory"));
}

}  // namespace
}  // namespace tilesieve::attention
