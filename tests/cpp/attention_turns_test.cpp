// Simulates a backward pass in which key tiles add to each query tile's dQ in a fixed order. If that is the
// order of their tickets, the pass must finish however few blocks are resident.
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <utility>

#include "attention_plan_fixtures.h"

namespace tilesieve::fixtures {
namespace {

using QueryTile = std::pair<int, int>;  // head and tile

struct Item {
  int turn;  // lower ones add first
  int key_tile;
  bool early;
  std::deque<QueryTile> visits;
};

// In the order drawn, which is also that of their turns. The GPU is small, so that short masks get several
// sections, early tickets and streams of several heads.
std::deque<Item> backward_items(const ColumnMask& bounds, int heads, int kv_heads) {
  const PreparedMask prepared(bounds);
  const auto mask = prepared.tiled<64>();
  const attention::Problem problem = masked_problem(bounds.query_length, bounds.key_length, heads, kv_heads);
  const Schedule schedule = attention::hopper::make_plan(problem, attention::Direction::kBackward,
                                                         {.sm_count = 16, .l2_bytes = 30 << 20})
                                .schedule;
  const auto work = [&](int, int rank) { return mask.query_tiles(mask.key_tile_at(rank)).size(); };

  std::deque<Item> items;
  for (const Schedule::Ticket& ticket : valid_tickets(schedule, work)) {
    Item item{static_cast<int>(items.size()), mask.key_tile_at(ticket.place.rank), ticket.early, {}};
    const TileRuns tiles = mask.query_tiles(item.key_tile);
    const int first_head = schedule.streams.first_head(ticket.place.stream);
    for (int head = first_head; head < first_head + schedule.streams.heads; ++head) {
      for (int i = 0; i < tiles.size(); ++i) {
        if (mask.cover(tiles[i], item.key_tile) != Cover::kHidden) item.visits.emplace_back(head, tiles[i]);
      }
    }
    items.push_back(std::move(item));
  }
  return items;
}

class Simulation {
 public:
  Simulation(std::deque<Item> items, int blocks) : undrawn_(std::move(items)), blocks_(blocks) {
    for (const Item& item : undrawn_) {
      for (const QueryTile& tile : item.visits) turns_to_come_[tile].insert(item.turn);
    }
  }

  // Blocks move at random, until none can.
  bool finishes(Random& random) {
    const int count = static_cast<int>(blocks_.size());
    for (int stuck = 0, block = 0; stuck < count;) {
      stuck = advance(blocks_[block]) ? 0 : stuck + 1;
      block = stuck == 0 ? random.between(0, count - 1) : (block + 1) % count;
    }
    return std::ranges::all_of(turns_to_come_, [](const auto& tile) { return tile.second.empty(); });
  }

 private:
  using Block = std::deque<Item>;  // its current item, and the one that it has prefetched

  bool advance(Block& block) {
    if (block.size() < 2 && !undrawn_.empty()) {
      block.push_back(std::move(undrawn_.front()));
      undrawn_.pop_front();
      return true;
    }
    if (block.empty()) return false;
    Item& item = block.front();
    if (item.visits.empty()) {
      block.pop_front();
      return true;
    }
    std::set<int>& turns = turns_to_come_.at(item.visits.front());
    if (*turns.begin() != item.turn) return false;
    turns.erase(turns.begin());
    item.visits.pop_front();
    return true;
  }

  std::deque<Item> undrawn_;
  std::vector<Block> blocks_;
  std::map<QueryTile, std::set<int>> turns_to_come_;
};

// A narrow window, and one key in the middle that every query sees.
ColumnMask window_and_a_global_key() {
  constexpr int kTokens = 4300;
  return ColumnMask::from(false, 2, kTokens, kTokens, [](int key) {
    return key == kTokens / 2 ? std::array{kTokens, 0, 0, 0} : std::array{key + 60, key - 60, 0, 0};
  });
}

void expect_to_finish(const std::deque<Item>& items, Random& random) {
  for (const int blocks : {1, 2, 7, kH100.sm_count}) {
    EXPECT_TRUE(Simulation(items, blocks).finishes(random)) << "with " << blocks << " blocks";
  }
}

TEST(DqTurns, FinishUnderEveryFamilyOfMasks) {
  for (int family = 0; family < kFamilies; ++family) {
    SCOPED_TRACE("family " + std::to_string(family));
    Random random(family);
    const ColumnMask mask = family_mask(static_cast<Family>(family), random_documents(random, 5, 1500));
    expect_to_finish(backward_items(mask, 14, family % 2 == 0 ? 14 : 7), random);
  }
}

TEST(DqTurns, FinishUnderArbitraryBounds) {
  for (int seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    expect_to_finish(backward_items(arbitrary_mask(random, 2000), 12, 3), random);
  }
}

TEST(DqTurns, FinishWithEarlyTickets) {
  Random random(0);
  const std::deque<Item> items = backward_items(window_and_a_global_key(), 15, 15);
  EXPECT_EQ(std::ranges::count(items, true, &Item::early), 12);
  expect_to_finish(items, random);
}

// The global key's tile is drawn first, and then waits for tiles that no block is free to draw.
TEST(DqTurns, DeadlockInTheOrderOfTheKeys) {
  Random random(0);
  std::deque<Item> items = backward_items(window_and_a_global_key(), 15, 15);
  for (Item& item : items) item.turn = item.key_tile;
  EXPECT_FALSE(Simulation(items, 1).finishes(random));
  EXPECT_FALSE(Simulation(items, 2).finishes(random));
}

}  // namespace
}  // namespace tilesieve::fixtures
