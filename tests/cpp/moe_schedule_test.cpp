// That the blocks of a grouped product, each working out its own share, do all the work exactly once.
#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <map>
#include <tuple>
#include <vector>

#include "moe/schedule.h"

namespace tilesieve::moe {
namespace {

template <class Width>
class MoeSchedule : public testing::Test {};

template <int... kWidth>
using Widths = testing::Types<std::integral_constant<int, kWidth>...>;
using AllWidths = Widths<16, 32, 48, 64, 96, 192>;
TYPED_TEST_SUITE(MoeSchedule, AllWidths);

TYPED_TEST(MoeSchedule, TilesPartAnExpertsRowsEvenly) {
  constexpr int kWidth = TypeParam::value;
  for (int rows = 1; rows <= 12 * kWidth; ++rows) {
    int next = 0;
    const int widest = token_tile(rows, kWidth, 0).rows;
    for (int index = 0; index < ceil_div(rows, kWidth); ++index) {
      const TokenTile tile = token_tile(rows, kWidth, index);
      ASSERT_EQ(tile.first, next) << rows << " rows, tile " << index;
      ASSERT_EQ(tile.first % width_grain(kWidth), 0) << rows << " rows, tile " << index;
      ASSERT_TRUE(tile.rows > 0 && tile.rows <= widest && widest <= kWidth)
          << rows << " rows, tile " << index;
      ASSERT_LT(widest - tile.rows, 2 * width_grain(kWidth)) << rows << " rows, tile " << index;
      next += tile.rows;
    }
    ASSERT_EQ(next, rows);
  }
}

TYPED_TEST(MoeSchedule, TheLastTileOfTheLargestExpertEndsWithItsRows) {
  constexpr int kRows = (1 << 30) - 3;
  const TokenTile last = token_tile(kRows, TypeParam::value, ceil_div(kRows, TypeParam::value) - 1);
  EXPECT_EQ(last.first + last.rows, kRows);
}

struct Problem {
  std::vector<int> counts;  // of each expert's rows
  int panels;
  int steps;
  int blocks;
  int most_parts;

  friend std::ostream& operator<<(std::ostream& out, const Problem& problem) {
    return out << testing::PrintToString(problem.counts) << " rows, " << problem.panels << " panels, "
               << problem.steps << " steps, " << problem.blocks << " blocks, parts " << problem.most_parts;
  }
};

Product product_of(const Problem& problem, const TileList& list) {
  return {.list = list,
          .panels = problem.panels,
          .steps = problem.steps,
          .blocks = problem.blocks,
          .most_parts = problem.most_parts};
}

// The list as the routing kernel leaves it.
std::vector<ExpertRows> listed_tiles(const std::vector<int>& counts, int width) {
  std::vector<ExpertRows> tiles;
  int row = 0;
  for (int expert = 0; expert < std::ssize(counts); ++expert) {
    const ExpertRows entry = {expert, row, counts[expert], static_cast<int>(tiles.size())};
    tiles.insert(tiles.end(), ceil_div(counts[expert], width), entry);
    row += ceil_div(counts[expert], kGroupRows) * kGroupRows;
  }
  return tiles;
}

// Each block's works, in order.
template <int kWidth>
std::vector<std::vector<Work>> shares_of(const Problem& problem) {
  std::vector<ExpertRows> tiles = listed_tiles(problem.counts, kWidth);
  int count = static_cast<int>(tiles.size());
  const Product product = product_of(problem, {&count, tiles.data(), kWidth});
  std::vector<std::vector<Work>> shares(problem.blocks);
  for (int block = 0; block < problem.blocks; ++block) {
    Share<kWidth> share(product, block);
    for (Work work = share.next(); work.steps != 0; work = share.next()) shares[block].push_back(work);
    EXPECT_EQ(share.next().steps, 0);
  }
  return shares;
}

std::vector<Problem> problems(int width, int most_parts) {
  std::vector<int> ragged(50);
  for (int expert = 0; expert < std::ssize(ragged); ++expert) ragged[expert] = expert * expert % (2 * width);
  const std::vector<std::vector<int>> routings = {
      {0, 0}, {0, 1, 0}, {1, 1, 1, 1, 1, 1, 1, 1}, {width, 0, width + 1, 7 * width - 3, 0}, ragged};
  std::vector<Problem> all;
  for (const std::vector<int>& counts : routings) {
    for (const auto& [panels, steps] : {std::pair{1, 1}, {2, 3}, {8, 6}, {6, 16}, {1, 57}, {16, 112}}) {
      for (const int blocks : {1, 7, 66, 132, 264}) {
        all.push_back({counts, panels, steps, blocks,
                       can_split_steps(width) ? std::min(most_parts, steps) : most_parts});
      }
    }
  }
  return all;
}

// The expert, the panel, and a token's row in the operand and among the expert's.
using Cell = std::tuple<int, int, int, int>;

std::vector<Cell> sorted_cells(const Problem& problem) {
  std::vector<Cell> cells;
  for (const ExpertRows& entry : listed_tiles(problem.counts, std::numeric_limits<int>::max() / 2)) {
    for (int panel = 0; panel < problem.panels; ++panel) {
      for (int row = 0; row < entry.rows; ++row)
        cells.emplace_back(entry.expert, panel, entry.first_row + row, row);
    }
  }
  return cells;
}

struct Part {
  int block;
  Work work;
};

// By the first of their cells, in the order of the blocks.
std::map<Cell, std::vector<Part>> parts_by_item(const std::vector<std::vector<Work>>& shares) {
  std::map<Cell, std::vector<Part>> parts;
  for (int block = 0; block < std::ssize(shares); ++block) {
    for (const Work& work : shares[block])
      parts[{work.expert, work.panel, work.first_row, work.tile.first}].push_back({block, work});
  }
  return parts;
}

void check_parts(const std::vector<Part>& parts, int steps) {
  int step = 0;
  int number = 0;
  for (const auto& [block, work] : parts) {
    ASSERT_EQ(work.first_step, step);
    ASSERT_GT(work.steps, 0);
    ASSERT_EQ(work.tile.rows, parts[0].work.tile.rows);
    ASSERT_EQ(work.parts, parts.size());
    ASSERT_EQ(work.part, number++);
    ASSERT_EQ(block - work.part, parts[0].block);
    step += work.steps;
  }
  ASSERT_EQ(step, steps);
}

TYPED_TEST(MoeSchedule, EveryStepOfEveryTokenIsTakenOnceByTheBlocksThatItNames) {
  constexpr int kWidth = TypeParam::value;
  for (const int most_parts : {1, 4, 28}) {
    for (const Problem& problem : problems(kWidth, most_parts)) {
      SCOPED_TRACE(problem);
      std::vector<Cell> taken;
      for (const auto& [first, parts] : parts_by_item(shares_of<kWidth>(problem))) {
        const Work& work = parts[0].work;
        ASSERT_TRUE(work.tile.rows > 0 && work.tile.rows <= kWidth && work.first_row % kGroupRows == 0);
        ASSERT_LE(parts.size(), can_split_steps(kWidth) ? most_parts : 1);
        ASSERT_NO_FATAL_FAILURE(check_parts(parts, problem.steps));
        for (int i = 0; i < work.tile.rows; ++i)
          taken.emplace_back(work.expert, work.panel, work.first_row + i, work.tile.first + i);
      }
      ASSERT_EQ(taken, sorted_cells(problem));
    }
  }
}

// A block has room for one partial sum.
TYPED_TEST(MoeSchedule, OnlyABlocksFirstItemIsShared) {
  for (const Problem& problem : problems(TypeParam::value, 28)) {
    for (const std::vector<Work>& works : shares_of<TypeParam::value>(problem)) {
      for (int i = 1; i < std::ssize(works); ++i) ASSERT_EQ(works[i].parts, 1) << problem;
    }
  }
}

TYPED_TEST(MoeSchedule, ItemsAreDealtEvenly) {
  for (const Problem& problem : problems(TypeParam::value, 4)) {
    const auto shares = shares_of<TypeParam::value>(problem);
    const auto [fewest, most] = std::ranges::minmax_element(shares, {}, &std::vector<Work>::size);
    ASSERT_LE(most->size() - fewest->size(), 1) << problem;
  }
}

TEST(MoeSplitItems, OneActiveExpertKeepsMostBlocksBusy) {
  const Problem few_tokens = {.counts = {0, 1}, .panels = 16, .steps = 56, .blocks = 132, .most_parts = 14};
  EXPECT_EQ(std::ranges::count_if(shares_of<48>(few_tokens), &std::vector<Work>::empty), 132 - 16 * 8);
  const Problem many_tokens = {.counts = {0, 384}, .panels = 16, .steps = 56, .blocks = 132, .most_parts = 4};
  EXPECT_EQ(std::ranges::count_if(shares_of<192>(many_tokens), &std::vector<Work>::empty), 132 - 32 * 4);
}

}  // namespace
}  // namespace tilesieve::moe
