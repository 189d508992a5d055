// The steps of expert parallelism: who owns what, what travels, and that the driver accepts the launches.
#include "fake_gpu.h"
#include "moe/parallel/operators.h"
#include "moe_fixtures.h"

namespace tilesieve::moe::fixtures {
namespace {

using runtime::kInt32;
using testing::ElementsAre;

constexpr DLDevice kCpu = {kDLCPU, 0};
constexpr int kLayerExperts = 8;
constexpr int kRanks = 3;
constexpr int kUnwritten = -7;

TEST(MoeShares, AreEvenAndHoldTheExpertsThatTheyOwn) {
  for (int ranks = 1; ranks <= 9; ++ranks) {
    for (int experts = 1; experts <= 30; ++experts) {
      const Shares shares = {experts, ranks};
      ASSERT_EQ(shares.first(0), 0);
      ASSERT_EQ(shares.first(ranks), experts);
      for (int rank = 0; rank < ranks; ++rank) {
        const int end = shares.first(rank + 1);
        ASSERT_EQ(end - shares.first(rank), experts / ranks + (rank < experts % ranks ? 1 : 0));
        for (int expert = shares.first(rank); expert < end; ++expert) ASSERT_EQ(shares.owner(expert), rank);
      }
    }
  }
}

struct Plan {
  Array<int> tallies;
  Array<int> route_tickets;
  Array<int> tickets;
  Array<int> sources;

  Plan(LayerCase& layer, Array<float> scales, DLDevice device, int ranks = kRanks)
      : tallies(kInt32, {ranks, 2}, kUnwritten),
        route_tickets(kInt32, layer.ids.shape, kUnwritten),
        tickets(kInt32, {std::ssize(layer.ids.values), 2}, kUnwritten),
        sources(tickets) {
    const parallel::Call call = {device, nullptr};
    const Tensor ids = layer.ids.tensor(device);
    const auto bytes = static_cast<int64_t>(parallel::plan_workspace(call, ids, kLayerExperts, ranks));
    parallel::plan(call, ids, kLayerExperts, scales.tensor(device), tallies.tensor(device),
                   route_tickets.tensor(device), tickets.tensor(device), sources.tensor(device),
                   Array<Byte>(kUint8, {bytes}, 0xff).tensor(device));
  }
};

TEST(MoeDispatch, RoutesShareARowIfTheirRankAndScaleAreTheSame) {
  LayerCase layer(3);
  layer.ids.values = {7, 0, 2, /**/ -1, 8, 6, /**/ 1, 0, 1};
  Array<float> scales(kFloat32, {kLayerExperts}, 1);
  scales.values[1] = 2;
  const Plan plan(layer, scales, kCpu);

  constexpr int kOne = std::bit_cast<int>(1.0F);
  constexpr int kTwo = std::bit_cast<int>(2.0F);
  const auto pairs = [](const Array<int>& array, int count) {
    return std::vector(array.values.begin(), array.values.begin() + int64_t{2} * count);
  };
  EXPECT_THAT(plan.tallies.values, ElementsAre(5, 3, 0, 0, 2, 2));
  EXPECT_THAT(plan.route_tickets.values, ElementsAre(5, 0, 1, kNoRow, kNoRow, 6, 2, 3, 4));
  EXPECT_EQ(pairs(plan.tickets, 7), std::vector({0, 0, 2, 0, 1, 1, 0, 2, 1, 1, 7, 0, 6, 1}));
  EXPECT_EQ(pairs(plan.sources, 5), std::vector({0, kOne, 2, kTwo, 2, kOne, 0, kOne, 1, kOne}));
}

Array<Byte> packed(LayerCase& layer, Array<int> sources, DLDevice device) {
  Array<Byte> rows(kUint8, {sources.shape[0], parallel::row_bytes(LayerCase::kHidden, true)}, 0xff);
  parallel::pack({device, nullptr}, layer.x.tensor(device), sources.tensor(device), true,
                 rows.tensor(device));
  return rows;
}

TEST(MoeDispatch, ARowIsCodesThenScalesThenZeros) {
  LayerCase layer(2);
  Array<int> source(kInt32, {1, 2}, 1);
  source.values[1] = std::bit_cast<int>(0.7F);
  std::vector<Byte> expected;
  std::vector<Byte> scales;
  for (int column = 0; column < LayerCase::kHidden; column += kBlockColumns) {
    const TokenMatrix x = {layer.x.values.data(), LayerCase::kHidden, 1};
    const auto [codes, scale] = cpu::quantized(cpu::load_block(x, 1, column), 0.7F);
    expected.insert(expected.end(), codes.begin(), codes.end());
    scales.push_back(scale);
  }
  expected.insert(expected.end(), scales.begin(), scales.end());
  expected.resize(288 / 2 + 12);
  EXPECT_EQ(packed(layer, source, kCpu).values, expected);
}

TEST(MoeArrivals, ATicketNamesARowOfItsOwnRankAndNeverOneOutsideTheBuffer) {
  const std::array<Tally, 3> tallies = {{{2, 1}, {0, 0}, {4, 2}}};
  const std::array<Ticket, 6> tickets = {{{0, 0}, {0, 0}, {0, 1}, {0, 0}, {0, kIntMax}, {0, -kIntMax}}};
  const Arrivals arrivals = {
      .tickets = tickets.data(), .tallies = tallies.data(), .ranks = 3, .row_count = 3};
  std::vector<int> rows(tickets.size());
  for (int ticket = 0; ticket < std::ssize(tickets); ++ticket) rows[ticket] = arrivals.row(ticket);
  EXPECT_THAT(rows, ElementsAre(0, 0, 2, 1, 2, 0));
}

// NOLINTNEXTLINE(misc-multiple-inheritance): how GoogleTest gives a fixture parameters
class MoeParallelLaunch : public FakeGpu, public testing::WithParamInterface<int> {
 protected:
  DLDevice gpu = {kDLCUDA, GetParam()};

  // Those of the launches since the last call.
  static std::vector<unsigned> grids() {
    std::vector<unsigned> blocks;
    for (const fake_cuda::Launch& launch : std::exchange(fake_cuda::state().launches, {})) {
      EXPECT_EQ(launch.config.blockDimX % 32, 0);
      blocks.push_back(launch.config.gridDimX);
    }
    return blocks;
  }
};

INSTANTIATE_TEST_SUITE_P(Gpus, MoeParallelLaunch, testing::Values(fake_cuda::kHopper, fake_cuda::kAmpere));

TEST_P(MoeParallelLaunch, ThePlanCoversEveryRouteAndWritesTalliesEvenWithoutTokens) {
  const auto plan = [&](int tokens, int ranks) {
    LayerCase layer(tokens);
    const Plan planned(layer, numbers(kLayerExperts, 1), gpu, ranks);
    return grids();
  };
  EXPECT_THAT(plan(0, kRanks), ElementsAre(1));
  EXPECT_THAT(plan(86, kRanks), ElementsAre(2, 3, 2));
  EXPECT_THAT(plan(700, parallel::kMaxRanks), ElementsAre(9, 17, 17, 9));
  EXPECT_THAT([&] { plan(1, parallel::kMaxRanks + 1); }, throws<InvalidArgument>("the group has 2049 ranks"));
}

TEST_P(MoeParallelLaunch, PackingAndServingTakeABlockForEachLiveRow) {
  LayerCase layer(1);
  const Experts experts = layer.experts(gpu);
  for (const int count : {0, 1, 2049}) {
    Array<int> tickets(kInt32, {count, 2}, 0);
    Array<int> tallies(kInt32, {1, 2}, count);
    Array<Byte> rows = packed(layer, tickets, gpu);
    EXPECT_EQ(grids(), std::vector<unsigned>(count > 0 ? 1 : 0, count));

    const parallel::Received received = {tallies.tensor(gpu), tickets.tensor(gpu), rows.tensor(gpu)};
    std::vector<Byte> scratch(parallel::serve_workspace(experts, received));
    Array<BFloat16Bits> out(kBFloat16, {count, LayerCase::kHidden}, 0);
    parallel::serve(experts, received, out.tensor(gpu), {scratch.data(), scratch.size()}, nullptr);
    const std::vector<unsigned> blocks = grids();
    ASSERT_EQ(blocks.empty(), count == 0);
    if (count == 0) continue;
    EXPECT_EQ(blocks[blocks.size() - 4], count);  // before two products and the combine
  }
}

}  // namespace
}  // namespace tilesieve::moe::fixtures
