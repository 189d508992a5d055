// Assigning chunks to ranks, and the checks of a join.
#include "tilesieve/parallel.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <random>

#include "runtime/tensor.h"

namespace tilesieve::parallel {
namespace {

using Work = std::vector<std::int64_t>;

Work loads(const Work& work, const std::vector<int>& owners, int ranks) {
  Work sums(ranks);
  for (std::size_t chunk = 0; chunk < work.size(); ++chunk) sums.at(owners.at(chunk)) += work[chunk];
  return sums;
}

std::int64_t heaviest(const Work& work, int ranks, Method method) {
  return std::ranges::max(loads(work, assign(work, ranks, method), ranks));
}

Work random_work(std::mt19937& engine, int chunks) {
  Work work(chunks);
  for (std::int64_t& each : work) each = static_cast<std::int64_t>(engine() % 1000);
  return work;
}

TEST(Assign, GreedyFillsTheLightestRankWithRoomAndThenTheLightest) {
  EXPECT_EQ(assign(Work{1, 9, 2, 2, 1}, 2, Method::kGreedy), (std::vector{0, 0, 1, 1, 1}));
  EXPECT_EQ(assign(Work{5, 5}, 3, Method::kGreedy), (std::vector{0, 1}));
  EXPECT_TRUE(assign(Work{}, 3, Method::kRefined).empty());
}

TEST(Assign, RefinedFindsTheBestSplitBetweenTwoRanks) {
  for (unsigned seed = 0; seed < 30; ++seed) {
    std::mt19937 engine(seed);
    const Work work = random_work(engine, 12);
    const std::int64_t total = std::reduce(work.begin(), work.end());
    std::int64_t best = total;
    for (unsigned half = 0; half < 1U << 12; ++half) {
      std::int64_t sum = 0;
      for (unsigned chunk = 0; chunk < 12; ++chunk) sum += (half >> chunk & 1U) * work[chunk];
      if (std::popcount(half) == 6) best = std::min(best, std::max(sum, total - sum));
    }
    EXPECT_EQ(heaviest(work, 2, Method::kRefined), best) << seed;
  }
}

TEST(Assign, RefiningKeepsTheCountsAndNeverLoses) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    std::mt19937 engine(seed);
    const int ranks = static_cast<int>(1 + engine() % 7);
    const int share = static_cast<int>(1 + engine() % 9);
    const Work work = random_work(engine, ranks * share);
    EXPECT_LE(heaviest(work, ranks, Method::kRefined), heaviest(work, ranks, Method::kGreedy));
    for (const Method method : {Method::kGreedy, Method::kRefined})
      EXPECT_EQ(loads(Work(work.size(), 1), assign(work, ranks, method), ranks), Work(ranks, share));
  }
}

TEST(Assign, RefusesNoRanksAndNegativeWork) {
  EXPECT_THROW(assign(Work{1}, 0, Method::kGreedy), InvalidArgument);
  EXPECT_THROW(assign(Work{-1}, 1, Method::kGreedy), InvalidArgument);
}

// Each tile of queries sees the `window` tiles up to its own, but the first `global` see all.
Balance balance_window(std::int64_t window, std::int64_t global) {
  Work tiles;
  Work reach;
  for (std::int64_t tile = 0; tile < 1024; ++tile) {
    const std::int64_t end = tile < global ? 1024 : tile + 1;
    const std::int64_t begin = std::max<std::int64_t>(tile + 1 - window, 0);
    tiles.push_back(end - begin);
    reach.insert(reach.end(), {begin, end, end, end});
  }
  return balance(tiles, reach, 1, 8);
}

TEST(Balance, LeavesNearlyEvenWorkInOrder) {
  const auto [chunk_tokens, owners] = balance_window(10, 0);
  EXPECT_EQ(chunk_tokens, 512);
  EXPECT_TRUE(std::ranges::is_sorted(owners));
}

TEST(Balance, GivesEachRankOneOfTheHeavyRows) {
  auto [chunk_tokens, owners] = balance_window(10, 8);
  ASSERT_EQ(chunk_tokens, 128);
  owners.resize(8);
  EXPECT_TRUE(std::ranges::is_permutation(owners, std::array{0, 1, 2, 3, 4, 5, 6, 7}));
}

TEST(Balance, RefusesAReachOutsideTheTiles) {
  EXPECT_THROW(balance(Work{1}, Work{0, 2, 2, 2}, 1, 1), InvalidArgument);
  EXPECT_THROW(balance(Work{1}, Work{0, 1}, 1, 1), InvalidArgument);
}

template <class T, std::size_t kRank>
Tensor tensor(std::vector<T>& values, DLDataType type, std::array<std::int64_t, kRank>& sizes) {
  return {.data = values.data(), .device = {kDLCPU, 0}, .ndim = kRank, .dtype = type, .shape = sizes.data()};
}

TEST(Add, SumsTheListedBlocksAndIgnoresOtherNumbers) {
  constexpr DLDataType kFloat = runtime::data_type(ElementType::kFloat32);
  std::vector<float> total(130, 1);
  std::vector<float> part(256);
  std::iota(part.begin(), part.end(), 0);
  std::vector<int> blocks = {-1, 1 << 30, 1, 0};
  std::array<std::int64_t, 4> total_sizes = {1, 130, 1, 1};
  std::array<std::int64_t, 4> part_sizes = {1, 256, 1, 1};
  std::array<std::int64_t, 2> block_sizes = {2, 2};
  const Tensor sums = tensor(total, kFloat, total_sizes);
  const Tensor values = tensor(part, kFloat, part_sizes);
  add(sums, {values, tensor(blocks, runtime::kInt32, block_sizes)}, nullptr);
  EXPECT_EQ(std::ranges::count(total, 1), 128);
  EXPECT_EQ(total[129], 1 + 129 + 1);

  EXPECT_THROW(add(sums, {values}, nullptr), InvalidArgument);
  block_sizes = {1, 4};
  EXPECT_THROW(add(sums, {values, tensor(blocks, runtime::kInt32, block_sizes)}, nullptr), InvalidArgument);
}

}  // namespace
}  // namespace tilesieve::parallel
