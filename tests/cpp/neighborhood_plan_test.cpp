// The planner's boxes, and the work that they lead to.
#include <gtest/gtest.h>

#include <map>
#include <set>

#include "neighborhood_fixtures.h"

namespace tilesieve::testing {
namespace {

using attention::Extents;
using attention::Placement;

constexpr int kTile = 128;
using Mask = NeighborhoodMask<kTile, kTile>;

Neighborhood image(int side, int window, int stride = 1, int dilation = 1) {
  const WindowAxis axis = {side, window, stride, dilation};
  return {.axes = {axis, axis}};
}

Neighborhood video(const Extents& stride) {
  return {.axes = {{80, 24, stride[0]}, {48, 24, stride[1]}, {30, 18, stride[2]}}};
}

struct Work {
  double ratio;  // of the pairs in visited tiles to the visible ones
  double full_share;
};

Work planned_work(const Neighborhood& grid, Placement placement) {
  const NeighborhoodParams params = plan_boxes(grid, kTile, kTile, placement);
  const Mask mask(params, 0, 0);
  std::map<Cover, double> covers;
  for (int tile = 0; tile < mask.queries().count(); ++tile) {
    const auto list = mask.key_tiles(tile);
    for (int index = 0; index < list.size(); ++index) ++covers[mask.cover(tile, list[index])];
  }
  EXPECT_EQ(covers[Cover::kHidden], 0);
  const double visits = covers[Cover::kFull] + covers[Cover::kPartial];
  return {visits * kTile * kTile / grid.tokens() / grid.window_keys(), covers[Cover::kFull] / visits};
}

TEST(NeighborhoodPlan, FindsBoxesThatNeedNoMaskingWhereThereAreSome) {
  for (const Placement placement : {Placement::kFixed, Placement::kFloating}) {
    for (const Neighborhood& grid : {image(256, 80, 16), video({8, 8, 16})}) {
      const Work work = planned_work(grid, placement);
      EXPECT_EQ(work.ratio, 1) << describe(grid);
      EXPECT_EQ(work.full_share, 1) << describe(grid);
    }
  }
}

TEST(NeighborhoodPlan, FloatingKeyBoxesSaveWork) {
  EXPECT_GT(planned_work(image(256, 80), Placement::kFixed).ratio, 1.28);
  EXPECT_LT(planned_work(image(256, 80), Placement::kFloating).ratio, 1.25);
  EXPECT_GT(planned_work(video({1, 1, 1}), Placement::kFixed).ratio, 1.7);
  EXPECT_LT(planned_work(video({1, 1, 1}), Placement::kFloating).ratio, 1.65);
}

TEST(NeighborhoodPlan, DilationCostsNothing) {
  EXPECT_EQ(planned_work(image(192, 33, 1, 3), Placement::kFloating).ratio,
            planned_work(image(64, 33), Placement::kFloating).ratio);
}

TEST(NeighborhoodPlan, NumbersTheTilesOfTheLargestGridWithMostPadding) {
  const WindowAxis axis = {512, 1, 1, 511};
  const Neighborhood grid = {.axes = {axis, axis, axis}};
  ASSERT_EQ(grid.tokens(), kMaxGridTokens);
  const NeighborhoodParams params = plan_boxes(grid, kTile, kTile, Placement::kFloating);
  const Mask mask(params, 0, 0);
  const int last = mask.queries().count() - 1;
  ASSERT_EQ(mask.key_tiles(last).size(), 1);
  EXPECT_EQ(mask.queries().token(last, 0), (510 * 512 + 510) * 512 + 510);
  EXPECT_EQ(mask.keys().token(mask.key_tiles(last)[0], 0), mask.queries().token(last, 0));
}

// The other side's tokens that any token of the tile meets.
template <int kSlots>
std::int64_t tokens_reached(const BoxTiling<kGridAxes, kSlots>& tiling, int tile, Side side) {
  std::set<int> reached;
  for (int slot = 0; slot < kSlots; ++slot) {
    const int own = tiling.token(tile, slot);
    for (int other = 0; own >= 0 && other < tiling.grid.tokens(); ++other) {
      if (side == Side::kQueries ? in_window(tiling.grid, own, other) : in_window(tiling.grid, other, own)) {
        reached.insert(other);
      }
    }
  }
  return std::ssize(reached);
}

TEST(NeighborhoodPlan, WidestSpanIsTheMostThatABoxReaches) {
  constexpr int kSlots = 32;
  for (unsigned seed = 0; seed < 150; ++seed) {
    const Neighborhood grid = GridSource(seed).grid(1 + static_cast<int>(seed % 3));
    const Boxes boxes = attention::plan_spans(grid, kSlots, 16);
    ASSERT_EQ(boxes.axes[0].extent * boxes.axes[1].extent * boxes.axes[2].extent, kSlots);
    const BoxTiling<kGridAxes, kSlots> tiling = {grid, boxes, 0};
    for (const Side side : {Side::kQueries, Side::kKeys}) {
      std::int64_t widest = 0;
      for (int tile = 0; tile < tiling.count(); ++tile) {
        widest = std::max(widest, tokens_reached(tiling, tile, side));
      }
      ASSERT_EQ(attention::widest_span(grid, boxes, side), widest) << describe(grid);
    }
  }
}

TEST(NeighborhoodPlan, SpansOfASmallWindowAreNearlySquare) {
  const Neighborhood grid = image(56, 7);
  EXPECT_LE(attention::widest_span(grid, attention::plan_spans(grid, 64, 16), Side::kQueries), 10 * 22);
}

}  // namespace
}  // namespace tilesieve::testing
