// Holds each mask type to the AttentionMask contract, against a predicate over pairs.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>

#include "example_masks.h"
#include "mask_fixtures.h"
#include "masks/dense.h"

namespace tilesieve::fixtures {
namespace {

using Predicate = std::function<bool(int query, int key)>;

// An exact mask calls a tile partial only if it is, and visits no hidden tile between two runs.
enum class Tightness : std::uint8_t { kSafe, kExact };

template <AttentionMask M>
class Contract {
 public:
  Contract(M mask, Predicate visible, Tightness tightness)
      : mask_(mask), visible_(std::move(visible)), exact_(tightness == Tightness::kExact) {
    for (int query_tile = 0; query_tile < query_tiles_; ++query_tile) {
      for (int key_tile = 0; key_tile < key_tiles_; ++key_tile) {
        covers_.push_back(cover_of_pairs(query_tile, key_tile));
      }
    }
  }

  void check() const {
    for (int key_tile = 0; key_tile < key_tiles_; ++key_tile) {
      SCOPED_TRACE("key tile " + std::to_string(key_tile));
      check_covers(key_tile);
      check_keys(key_tile);
      check_list(mask_.query_tiles(key_tile), query_tiles_, [&](int tile) { return truth(tile, key_tile); });
    }
    check_permutation(key_tiles_, [&](int rank) { return mask_.key_tile_at(rank); });

    // The backward pass's tile heights have no walk from a query tile.
    if constexpr (!M::kStoresKeys || M::kQueryTile >= 128) {
      for (int query_tile = 0; query_tile < query_tiles_; ++query_tile) {
        SCOPED_TRACE("query tile " + std::to_string(query_tile));
        check_list(mask_.key_tiles(query_tile), key_tiles_,
                   [&](int tile) { return truth(query_tile, tile); });
      }
      check_permutation(query_tiles_, [&](int rank) { return mask_.query_tile_at(rank); });
    }
  }

 private:
  bool sees(int query, int key) const { return key >= 0 && visible_(query, key); }
  Cover truth(int query_tile, int key_tile) const { return covers_[query_tile * key_tiles_ + key_tile]; }

  Cover cover_of_pairs(int query_tile, int key_tile) const {
    const Range rows = mask_.queries().tokens(query_tile);
    int seen = 0;
    for (int query = rows.begin; query < rows.end; ++query) {
      for (int slot = 0; slot < M::kKeyTile; ++slot)
        seen += int{sees(query, mask_.keys().token(key_tile, slot))};
    }
    if (seen == 0) return Cover::kHidden;
    return seen == (rows.end - rows.begin) * M::kKeyTile ? Cover::kFull : Cover::kPartial;
  }

  void check_covers(int key_tile) const {
    for (int query_tile = 0; query_tile < query_tiles_; ++query_tile) {
      const Cover cover = mask_.cover(query_tile, key_tile);
      if (!exact_ && cover == Cover::kPartial) continue;
      ASSERT_EQ(cover, truth(query_tile, key_tile)) << "query tile " << query_tile;
    }
  }

  void check_keys(int key_tile) const {
    for (int slot = 0; slot < M::kKeyTile; ++slot) {
      const int token = mask_.keys().token(key_tile, slot);
      const auto key = mask_.key(key_tile, slot);
      bool seen = false;
      for (int query = 0; query < mask_.queries().length; ++query) {
        // Kernels start their 32 bits at slots of their own choosing.
        const int query_slot = query % M::kQueryTile;
        const int bit = std::min(query_slot, (query + slot) % 32);
        const uint32_t hidden = mask_.hidden_queries(key, query / M::kQueryTile, query_slot - bit);
        ASSERT_EQ((hidden >> bit & 1U) == 0, sees(query, token)) << "query " << query << ", slot " << slot;
        seen |= sees(query, token);
      }
      if (token >= 0 && query_tiles_ > 0) {
        ASSERT_EQ(mask_.unseen(key), !seen) << "slot " << slot;
      }
    }
  }

  void check_list(TileRuns list, int tiles, const std::function<Cover(int)>& cover_of) const {
    ASSERT_TRUE(
        std::ranges::is_sorted(std::array{0, list.begin, list.gap_begin, list.gap_end, list.end, tiles}));
    std::vector<int> visits(tiles);
    for (int index = 0; index < list.size(); ++index) ++visits.at(list[index]);

    int runs = 0;
    for (int tile = 0; tile < tiles; ++tile) {
      if (cover_of(tile) != Cover::kHidden && (tile == 0 || cover_of(tile - 1) == Cover::kHidden)) ++runs;
    }
    for (int tile = 0; tile < tiles; ++tile) {
      if (cover_of(tile) != Cover::kHidden) {
        ASSERT_EQ(visits[tile], 1) << "visible tile " << tile;
      } else if (exact_ && runs <= 2) {
        ASSERT_EQ(visits[tile], 0) << "hidden tile " << tile;
      }
    }
  }

  static void check_permutation(int tiles, const std::function<int(int)>& tile_at) {
    std::vector<int> visits(tiles);
    for (int rank = 0; rank < tiles; ++rank) ++visits.at(tile_at(rank));
    ASSERT_EQ(std::ranges::count(visits, 1), tiles);
  }

  M mask_;
  Predicate visible_;
  bool exact_;
  int query_tiles_ = mask_.queries().count();
  int key_tiles_ = mask_.keys().count();
  std::vector<Cover> covers_;
};

template <class Height>
class MaskContract : public testing::Test {
 protected:
  static constexpr int kQueryTile = Height::value;

  static void for_seeds(int count, const std::function<void(Random&)>& check) {
    for (int seed = 0; seed < count && !HasFailure(); ++seed) {
      SCOPED_TRACE("seed " + std::to_string(seed));
      Random random(seed * 1000 + kQueryTile);
      check(random);
    }
  }

  static void check_intervals(const ColumnMask& mask, Tightness tightness) {
    const PreparedMask prepared(mask);
    const auto visible = [&](int query, int key) { return mask.visible(query, key); };
    Contract(prepared.tiled<kQueryTile>(), visible, tightness).check();
  }
};

template <int kValue>
using Height = std::integral_constant<int, kValue>;
using Heights = testing::Types<Height<64>, Height<80>, Height<128>, Height<192>>;
TYPED_TEST_SUITE(MaskContract, Heights);

TYPED_TEST(MaskContract, DenseIsExact) {
  TestFixture::for_seeds(20, [](Random& random) {
    const MaskParams params = {random.length(500), random.length(500), nullptr, 0, 0, 1};
    const DenseMask<TypeParam::value, 128> mask(params, 0, 0);
    Contract(mask, [](int, int) { return true; }, Tightness::kExact).check();
  });
}

TYPED_TEST(MaskContract, CausalIsExact) {
  TestFixture::for_seeds(60, [](Random& random) {
    const MaskParams params = {random.length(600), random.length(600), nullptr, 0, 0, 1};
    const CausalMask<TypeParam::value, 128> mask(params, 0, 0);
    const auto visible = [&](int query, int key) {
      return key - params.key_length <= query - params.query_length;
    };
    Contract(mask, visible, Tightness::kExact).check();
  });
}

TYPED_TEST(MaskContract, OrdinaryIntervalsAreExact) {
  for (int family = 0; family < kFamilies; ++family) {
    SCOPED_TRACE("family " + std::to_string(family));
    TestFixture::for_seeds(6, [&](Random& random) {
      const auto documents = random_documents(random, random.between(1, 5), 500);
      TestFixture::check_intervals(family_mask(static_cast<Family>(family), documents), Tightness::kExact);
    });
  }
}

TYPED_TEST(MaskContract, ArbitraryIntervalsAreSafe) {
  TestFixture::for_seeds(120, [](Random& random) {
    TestFixture::check_intervals(arbitrary_mask(random, 900), Tightness::kSafe);
  });
}

TYPED_TEST(MaskContract, LogSparseIsSafe) {
  TestFixture::for_seeds(20, [](Random& random) {
    const int tokens = random.length(1200);
    const LogSparseMask<TypeParam::value, 128> mask({tokens, tokens, nullptr, 0, 0, 1}, 0, 0);
    const auto visible = [](int query, int key) {
      return query == key || (query > key && std::has_single_bit(static_cast<unsigned>(query - key)));
    };
    Contract(mask, visible, Tightness::kSafe).check();
  });
}

TEST(LogSparseMask, SkipsTheTilesBetweenTwoDistances) {
  const LogSparseMask<128, 128> mask({1024, 1024, nullptr, 0, 0, 1}, 0, 0);
  EXPECT_EQ(mask.cover(3, 0), Cover::kHidden);
}

TEST(ChunkRule, ShowsAKeyToTheRestOfItsChunk) {
  constexpr int kTokens = 30;
  for (int key = 0; key < kTokens; ++key) {
    const KeyBounds bounds = masks::ChunkRule{7}({0, 0, key, kTokens, kTokens});
    const uint32_t hidden = bounds.upper.bits(0) | bounds.lower.bits(0);
    for (int query = 0; query < kTokens; ++query)
      EXPECT_EQ((hidden >> query & 1U) == 0, query >= key && query / 7 == key / 7) << query << ", " << key;
  }
}

TEST(IntervalMask, ReadsThePlaneOfItsBatchEntryAndHead) {
  std::vector<int> planes;
  for (int plane = 0; plane < 6; ++plane) {
    const PreparedMask prepared(ColumnMask{true, 1, 10, 1, {plane + 10}});
    planes.insert(planes.end(), prepared.words().begin(), prepared.words().end());
  }
  const int64_t words = mask_words(10, 1);
  const MaskParams params = {10, 1, planes.data(), 3 * words, words, 4};
  for (int batch = 0; batch < 2; ++batch) {
    for (int head = 0; head < 12; ++head) {
      const void* keys = IntervalMask<128, 128>(params, batch, head).stored_keys(0);
      EXPECT_EQ(keys, planes.data() + (batch * 3 + head / 4) * words);
    }
  }
}

}  // namespace
}  // namespace tilesieve::fixtures
