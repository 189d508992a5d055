// That the driver accepts the experts' launches, at the smallest and the largest sizes.
#include "fake_gpu.h"
#include "moe/padded/passes.h"
#include "moe_fixtures.h"

namespace tilesieve::moe::fixtures {
namespace {

// NOLINTNEXTLINE(misc-multiple-inheritance): how GoogleTest gives a fixture parameters
class MoeLaunch : public FakeGpu, public testing::WithParamInterface<int> {
 protected:
  DLDevice gpu = {kDLCUDA, GetParam()};
  std::vector<fake_cuda::Launch>& launches = fake_cuda::state().launches;
};

INSTANTIATE_TEST_SUITE_P(Gpus, MoeLaunch, testing::Values(fake_cuda::kHopper, fake_cuda::kAmpere));

TEST_P(MoeLaunch, TheLayerLaunchesUnlessThereAreNoTokens) {
  for (const int tokens : {0, 1, 16, 17, 700, 9000}) {
    LayerCase layer(tokens);
    launches.clear();
    layer.run(layer.experts(gpu), layer.tokens(gpu));
    EXPECT_EQ(launches.empty(), tokens == 0);
  }
}

TEST_P(MoeLaunch, AFewTokensTakeTwoKernels) {
  for (const int tokens : {1, 4, 5}) {
    LayerCase layer(tokens);
    launches.clear();
    layer.run(layer.experts(gpu), layer.tokens(gpu));
    EXPECT_EQ(launches.size(), tokens <= 4 ? 2 : 4);
  }
}

TEST_P(MoeLaunch, TokensThatChooseNoExpertStillGetTheirZeros) {
  LayerCase layer(5);
  layer.ids.shape[1] = layer.weights.shape[1] = 0;
  layer.run(layer.experts(gpu), layer.tokens(gpu));
  EXPECT_FALSE(launches.empty());
}

TEST_P(MoeLaunch, APaddedPassCoversEveryColumnAndSkipsAnEmptyCall) {
  constexpr int kBlockReach = 32 * QuantizePass::kRunColumns * QuantizePass::kDepth;
  for (const auto& [rows, columns] : {std::pair{0, 32}, {1, 32}, {3, 7200}, {1 << 30, 64}, {2, kMaxWidth}}) {
    launches.clear();
    padded::run(QuantizePass{{.moves = rows, .out = {.capacity = rows, .columns = columns}}}, {gpu, nullptr});
    ASSERT_EQ(launches.size(), rows == 0 ? 0 : 1);
    if (rows == 0) continue;
    EXPECT_EQ(launches[0].config.gridDimY, ceil_div(columns, kBlockReach));
    EXPECT_LE(launches[0].config.gridDimX, rows);
  }
}

}  // namespace
}  // namespace tilesieve::moe::fixtures
