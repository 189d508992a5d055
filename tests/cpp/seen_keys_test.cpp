#include "attention/seen_keys.h"

#include <gtest/gtest.h>

#include <map>
#include <memory>

#include "neighborhood_fixtures.h"

namespace tilesieve::testing {
namespace {

using attention::Placement;

void expect_whole_windows(const Neighborhood& grid, std::map<int, int>& keys_seen) {
  for (int query = 0; query < grid.tokens(); ++query) {
    int expected = grid.extra_keys;
    for (int key = 0; key < grid.tokens(); ++key) expected += int{in_window(grid, query, key)};
    ASSERT_EQ(keys_seen[query], expected) << query;
  }
}

// Each query must get its whole window from the keys that its warpgroup multiplies, and nothing else.
template <int kAxes, int kWidth>
void expect_exact_windows(const NeighborhoodParams& params) {
  using Seen = SeenKeys<kAxes, kWidth>;
  const NeighborhoodMask<Seen::kSlots, Seen::kSlots, kAxes> mask(params, 0, 0);
  const auto seen = std::make_unique<Seen>();
  std::map<int, int> keys_seen;
  for (int query_tile = 0; query_tile < mask.queries().count(); ++query_tile) {
    const auto key_tiles = mask.key_tiles(query_tile);
    for (int visit = 0; visit < key_tiles.size(); ++visit) {
      const int key_tile = key_tiles[visit];
      for (int i = 0; i < Seen::coordinates(params.queries); ++i)
        seen->note(params.keys, key_tile, Seen::coordinate(params, query_tile, i));
      seen->present = {~0U, ~0U, ~0U, ~0U};
      for (int slot = 0; slot < Seen::kSlots; ++slot) {
        const int query = mask.queries().token(query_tile, slot);
        if (query < 0) continue;
        const int first = seen->first_key(params.queries, slot / 64 * 64);
        ASSERT_TRUE(first % 8 == 0 && first >= 0 && first + kWidth <= Seen::kSlots) << first;
        for (int i = 0; i < kWidth; ++i) {
          const int key = mask.keys().token(key_tile, first + Seen::slot(i % 4, i / 4));
          if (key < 0 && mask.keys().is_extra(key_tile)) continue;  // that is for `present` to hide
          const bool visible = (seen->by_query(params.queries, slot, i % 4, first) >> i / 4 & 1) != 0;
          ASSERT_EQ(visible, key >= 0 && in_window(params.grid, query, key)) << query << " and " << key;
          keys_seen[query] += int{visible};
        }
      }
    }
  }
  expect_whole_windows(params.grid, keys_seen);
}

template <int kAxes>
void expect_exact_windows(const NeighborhoodParams& params, int width) {
  if (width == 64) return expect_exact_windows<kAxes, 64>(params);
  if (width == 96) return expect_exact_windows<kAxes, 96>(params);
  expect_exact_windows<kAxes, 128>(params);
}

TEST(SeenKeys, GiveEveryQueryItsWindowForAnyBoxes) {
  GridSource source(7);
  std::map<int, int> widths;
  for (int round = 0; round < 150; ++round) {
    Neighborhood grid = source.grid(1 + round % 3);
    for (WindowAxis& axis : grid.axes) axis.length -= axis.length % axis.dilation;
    if (round % 4 != 0) grid.extra_keys = 0;
    const auto boxes = [&](Placement placement) {
      attention::Extents extents = {1, 1, 1};
      for (int bit = 0; bit < 7; ++bit) extents.at(source.between(0, grid.rank() - 1)) *= 2;
      return attention::make_boxes(grid, extents, placement);
    };
    const NeighborhoodParams params = {grid, boxes(Placement::kFixed), boxes(Placement::kFloating)};
    const int width = attention::seen_width(params);
    ++widths[width];
    SCOPED_TRACE(describe(grid));
    const auto expect =
        std::array<void (*)(const NeighborhoodParams&, int), kGridAxes>{
            expect_exact_windows<1>, expect_exact_windows<2>, expect_exact_windows<3>}
            .at(grid.rank() - 1);
    ASSERT_NO_FATAL_FAILURE(expect(params, width));
  }
  for (const int width : {64, 96, 128}) EXPECT_GT(widths[width], 5) << width;
}

TEST(SeenKeys, WarpgroupsSkipAQuarterOfEachTileUnderAMidSizeWindow) {
  const Neighborhood grid = {{{64, 17}, {64, 17}}};
  EXPECT_EQ(attention::seen_width(attention::plan_boxes(grid, 128, 128, Placement::kFloating)), 96);
}

}  // namespace
}  // namespace tilesieve::testing
