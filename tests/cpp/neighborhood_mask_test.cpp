// Holds NeighborhoodMask to the AttentionMask contract, pair by pair, on random grids and boxes.
#include <gtest/gtest.h>

#include <set>

#include "neighborhood_fixtures.h"

namespace tilesieve::testing {
namespace {

using attention::Placement;

void expect_ranges_as_defined(const WindowAxis& axis) {
  for (int query = 0; query < axis.length; ++query) {
    for (int key = query % axis.dilation; key < axis.length; key += axis.dilation) {
      const int length = axis.group_length(query % axis.dilation);
      const int i = query / axis.dilation;
      const int j = key / axis.dilation;
      ASSERT_EQ(axis.keys_of(i, length).contains({j, j + 1}), sees_along(axis, query, key));
      ASSERT_EQ(axis.queries_of(j, length).contains({i, i + 1}), sees_along(axis, query, key));
      ASSERT_TRUE((Range{0, length}.contains(axis.keys_of(i, length))));
      ASSERT_TRUE((Range{0, length}.contains(axis.queries_of(j, length))));
    }
  }
}

TEST(NeighborhoodWindow, BothRangesMatchTheDefinitionOnEveryShortAxis) {
  for (int length = 1; length <= 24; ++length) {
    for (int window = 1; window <= length; ++window) {
      for (int stride = 1; stride <= window; ++stride) {
        for (int dilation = 1; dilation * window <= length; ++dilation) {
          SCOPED_TRACE(describe({.axes = {{length, window, stride, dilation}}}));
          ASSERT_NO_FATAL_FAILURE(expect_ranges_as_defined({length, window, stride, dilation, false}));
          ASSERT_NO_FATAL_FAILURE(expect_ranges_as_defined({length, window, stride, dilation, true}));
        }
      }
    }
  }
}

template <class List>
std::multiset<int> tiles_in(const List& list) {
  std::multiset<int> tiles;
  for (int index = 0; index < list.size(); ++index) tiles.insert(list[index]);
  return tiles;
}

template <int kQueryTile, int kKeyTile, int kAxes>
class Contract {
 public:
  static_assert(AttentionMask<NeighborhoodMask<kQueryTile, kKeyTile, kAxes>>);

  Contract(unsigned seed, Placement placement) : source_(seed) {
    Neighborhood& grid = params_.grid;
    grid = source_.grid(seed % 4 == 0 ? source_.between(1, kAxes) : kAxes);
    if (source_.between(0, 1) == 0) grid.extra_keys = source_.between(1, 2 * kKeyTile + 1);
    // The flags of two samples alternate, and the mask is the second's.
    flags_ = source_.flags(2 * key_count());
    if (source_.between(0, 2) == 0) grid.grid_presence = {flags_.data(), 1, 2};
    if (source_.between(0, 2) == 0) grid.extra_presence = {flags_.data() + 2L * grid.tokens(), 1, 2};
    params_ = seed % 2 == 0 ? attention::plan_boxes(grid, kQueryTile, kKeyTile, placement)
                            : NeighborhoodParams{
                                  grid, make_boxes(grid, source_.box(kQueryTile, kAxes), Placement::kFixed),
                                  make_boxes(grid, source_.box(kKeyTile, kAxes), placement)};
  }

  const Neighborhood& grid() const { return params_.grid; }
  const std::set<Cover>& covers() const { return covers_; }

  // Each query must meet each of its keys once, and no other.
  void walk_from_queries() {
    std::vector<int> met(pair(grid().tokens(), 0));
    for (int rank = 0; rank < mask_.queries().count(); ++rank) {
      const int query_tile = mask_.query_tile_at(rank);
      for (const int key_tile : tiles_in(mask_.key_tiles(query_tile))) {
        ASSERT_LT(key_tile, mask_.keys().count());
        ASSERT_NO_FATAL_FAILURE(visit(query_tile, key_tile, met));
      }
    }
    expect_each_pair_once(met);
  }

  void walk_from_keys() {
    std::vector<int> met(pair(grid().tokens(), 0));
    for (int rank = 0; rank < mask_.keys().count(); ++rank) {
      const int key_tile = mask_.key_tile_at(rank);
      for (const int query_tile : tiles_in(mask_.query_tiles(key_tile))) {
        ASSERT_LT(query_tile, mask_.queries().count());
        ASSERT_NO_FATAL_FAILURE(visit(query_tile, key_tile, met));
      }
    }
    expect_each_pair_once(met);
  }

  // Listed or not, a tile's cover must be true.
  void visit_every_tile() {
    std::vector<int> met(pair(grid().tokens(), 0));
    for (int query_tile = 0; query_tile < mask_.queries().count(); ++query_tile) {
      for (int key_tile = 0; key_tile < mask_.keys().count(); ++key_tile) {
        ASSERT_NO_FATAL_FAILURE(visit(query_tile, key_tile, met));
      }
    }
    expect_each_pair_once(met);
  }

  void expect_keys_in_one_slot_each() const {
    std::vector<int> slots(key_count());
    for (int tile = 0; tile < mask_.keys().count(); ++tile) {
      for (int slot = 0; slot < kKeyTile; ++slot) {
        const int key = mask_.keys().token(tile, slot);
        ASSERT_EQ(mask_.has_key(tile, slot), key >= 0 && present(key));
        if (key < 0) continue;
        ++slots.at(key);
        ASSERT_EQ(mask_.unseen(mask_.key(tile, slot)), !present(key));
      }
    }
    EXPECT_EQ(slots, std::vector(key_count(), 1));
  }

 private:
  int key_count() const { return grid().tokens() + grid().extra_keys; }
  std::size_t pair(int query, int key) const { return static_cast<std::size_t>(query) * key_count() + key; }

  bool present(int key) const {
    const KeyPresence& presence = key < grid().tokens() ? grid().grid_presence : grid().extra_presence;
    return presence.data == nullptr || flags_.at(2 * key + 1) != 0;
  }

  void visit(int query_tile, int key_tile, std::vector<int>& met) {
    const Cover cover = mask_.cover(query_tile, key_tile);
    covers_.insert(cover);
    if (cover == Cover::kHidden) return;
    for (int key_slot = 0; key_slot < kKeyTile; ++key_slot) {
      const int key = mask_.keys().token(key_tile, key_slot);
      ASSERT_TRUE(key >= 0 || cover != Cover::kFull);
      for (int query_slot = 0; query_slot < kQueryTile; ++query_slot) {
        const int query = mask_.queries().token(query_tile, query_slot);
        if (query < 0) continue;
        const bool visible = key >= 0 && present(key) && in_window(grid(), query, key);
        ASSERT_TRUE(visible || cover != Cover::kFull) << query << " and " << key;
        ASSERT_EQ(answers(query_tile, query_slot, key_tile, key_slot), visible ? 2 : 0)
            << query << " and " << key;
        if (!visible) continue;
        ++met.at(pair(query, key));
        if (key >= grid().tokens()) continue;
        ASSERT_EQ(BiasCode::key(grid(), mask_.keys().position(key_tile, key_slot)) -
                      BiasCode::query(grid(), mask_.queries().position(query_tile, query_slot)),
                  bias_entry(grid(), query, key));
      }
    }
  }

  // How many of the two ways to ask call the pair visible: in words of 16 or 32 bits.
  int answers(int query_tile, int query_slot, int key_tile, int key_slot) const {
    const auto key = mask_.key(key_tile, key_slot);
    int count = 0;
    for (const int word : {16, 32}) {
      const uint32_t queries = mask_.hidden_queries(key, query_tile, query_slot / word * word);
      if ((queries >> query_slot % word & 1) == 0) ++count;
    }
    return count;
  }

  void expect_each_pair_once(const std::vector<int>& met) const {
    for (int query = 0; query < grid().tokens(); ++query) {
      for (int key = 0; key < key_count(); ++key) {
        ASSERT_EQ(met[pair(query, key)], present(key) && in_window(grid(), query, key) ? 1 : 0)
            << query << " and " << key;
      }
    }
  }

  GridSource source_;
  std::vector<unsigned char> flags_;
  NeighborhoodParams params_{};
  NeighborhoodMask<kQueryTile, kKeyTile, kAxes> mask_{params_, 1, 0};
  std::set<Cover> covers_;
};

template <class C>
class NeighborhoodContract : public ::testing::Test {};
using Tilings = ::testing::Types<Contract<16, 16, 1>, Contract<128, 64, 1>, Contract<16, 32, 2>,
                                 Contract<64, 128, 2>, Contract<32, 16, 3>, Contract<128, 128, 3>>;
TYPED_TEST_SUITE(NeighborhoodContract, Tilings);

constexpr unsigned kSeeds = 40;

TYPED_TEST(NeighborhoodContract, HoldsForFixedBoxes) {
  std::set<Cover> covers;
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    TypeParam contract(seed, Placement::kFixed);
    SCOPED_TRACE(describe(contract.grid()));
    ASSERT_NO_FATAL_FAILURE(contract.expect_keys_in_one_slot_each());
    ASSERT_NO_FATAL_FAILURE(contract.walk_from_queries());
    ASSERT_NO_FATAL_FAILURE(contract.walk_from_keys());
    ASSERT_NO_FATAL_FAILURE(contract.visit_every_tile());
    covers.insert(contract.covers().begin(), contract.covers().end());
  }
  EXPECT_EQ(covers, (std::set{Cover::kHidden, Cover::kPartial, Cover::kFull}));
}

TYPED_TEST(NeighborhoodContract, HoldsForFloatingKeyBoxes) {
  for (unsigned seed = kSeeds; seed < 2 * kSeeds; ++seed) {
    TypeParam contract(seed, Placement::kFloating);
    SCOPED_TRACE(describe(contract.grid()));
    ASSERT_NO_FATAL_FAILURE(contract.walk_from_queries());
  }
}

}  // namespace
}  // namespace tilesieve::testing
