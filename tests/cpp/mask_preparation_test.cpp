// What preparation promises beyond the mask contract: tight lists, useful orders, and safety under bad
// values.
#include <gtest/gtest.h>

#include <algorithm>
#include <limits>

#include "mask_fixtures.h"
#include "masks/cpu.h"

namespace tilesieve::fixtures {
namespace {

using masks::Cpu;

TEST(MaskPreparation, ReproducesThePublishedTileSparsity) {
  const std::vector<std::vector<Document>> layouts = {
      {{885, 3145}, {296, 2203, true}, {528, 2844}},
      {{321, 2481}, {245, 1388}, {428, 1978, true}, {357, 2345}},
      {{245, 1041}, {737, 2718, true}, {391, 1420, true}, {275, 1191}, {328, 1822}},
      {{310, 1858}, {218, 872, true}, {156, 529}, {340, 2059}, {138, 1089, true}, {416, 1785}},
      {{114, 1144}, {64, 407}, {483, 1709, true}, {300, 1187}, {168, 1138}, {150, 915, true}, {490, 1692}},
  };
  // FlashMask's figures. Its QK-sparse mask has 0.5200; a count over the pairs gives 0.5245, which takes in
  // the tiles that only causality and an interval together hide.
  const std::array<double, kFamilies> sparsity = {0.9243, 0.8625, 0.7405, 0.8354,
                                                  0.6732, 0.8562, 0.3711, 0.5245};
  for (int family = 0; family < kFamilies; ++family) {
    int hidden = 0;
    for (const auto& documents : layouts) {
      const PreparedMask prepared(family_mask(static_cast<Family>(family), documents));
      for (int tile = 0; tile < 64 * 64; ++tile) {
        if (prepared.tiled<128>().cover(tile / 64, tile % 64) == Cover::kHidden) ++hidden;
      }
    }
    EXPECT_NEAR(hidden / (5.0 * 64 * 64), sparsity[family], 0.5e-4) << "family " << family;
  }
}

TEST(MaskPreparation, AWindowIsOneNumberOrTwoSides) {
  const auto sides = [](const masks::Documents& mask) {
    return std::pair(mask.window.left, mask.window.right);
  };
  using Sides = std::pair<masks::Window::Side, masks::Window::Side>;
  EXPECT_EQ(sides({.window = 5}), Sides(5, 5));
  EXPECT_EQ(sides({.window = std::optional<int64_t>(5)}), Sides(5, 5));
  EXPECT_EQ(sides({.window = std::nullopt}), Sides());
  EXPECT_EQ(sides({.window = {std::nullopt, 3}}), Sides(std::nullopt, 3));
}

TEST(MaskPreparation, AListLeavesOutTheWidestGap) {
  Random random(0);
  for (int trial = 0; trial < 2000; ++trial) {
    std::string tiles;  // '#' for a visible tile
    while (tiles.size() < 96) tiles.append(random.between(1, 40), random.between(0, 1) == 0 ? '#' : '.');
    tiles.resize(96);
    masks::RunsBuilder builder;
    for (int first = 0; first < 96; first += 32) {
      uint32_t bits = 0;
      for (int bit = 0; bit < 32; ++bit) bits |= uint32_t{tiles[first + bit] == '#'} << bit;
      builder.add(first, bits);
    }

    const TileRuns runs = builder.runs();
    const std::size_t first = tiles.find('#');
    ASSERT_EQ(runs.begin, first == std::string::npos ? 0 : first) << tiles;
    ASSERT_EQ(runs.end, tiles.rfind('#') + 1) << tiles;
    const std::string gap(runs.gap_end - runs.gap_begin, '.');
    ASSERT_EQ(tiles.substr(runs.gap_begin, gap.size()), gap) << tiles;
    ASSERT_EQ(tiles.substr(runs.begin, runs.end - runs.begin).find(gap + '.'), std::string::npos) << tiles;
  }
}

TEST(MaskPreparation, WorkClassesAreQuartersOfAnOctave) {
  using masks::work_class;
  EXPECT_EQ(work_class(0), masks::kWorkClasses - 1);
  EXPECT_EQ(work_class(8), work_class(0));
  for (int tiles = 8; tiles < 5000; ++tiles) ASSERT_LE(work_class(tiles + 1), work_class(tiles));
  for (int tiles = 8; tiles < kMaxTokens / 64; tiles *= 2)
    ASSERT_EQ(work_class(2 * tiles), work_class(tiles) - 4);
  EXPECT_GE(work_class(kMaxTokens / 64), 0);
}

template <int kQueryTile>
void expect_query_order(const PreparedMask& prepared) {
  const auto mask = prepared.tiled<kQueryTile>();
  std::vector<std::pair<int, int>> order;
  for (int rank = 0; rank < mask.queries().count(); ++rank) {
    const int tile = mask.query_tile_at(rank);
    order.emplace_back(masks::work_class(mask.key_tiles(tile).size()), -tile);
  }
  EXPECT_TRUE(std::ranges::is_sorted(order));
  EXPECT_LT(order.front().first, order.back().first);
}

TEST(MaskPreparation, HeavyTilesComeFirstAndNeighboursStayTogether) {
  Random random(0);
  const PreparedMask prepared(family_mask(Family::kCausalDocument, random_documents(random, 12, 9000)));
  expect_query_order<128>(prepared);
  expect_query_order<192>(prepared);

  const auto mask = prepared.tiled<128>();
  std::vector<std::pair<int, int>> order;
  for (int rank = 0; rank < mask.keys().count(); ++rank) {
    const int tile = mask.key_tile_at(rank);
    order.emplace_back(masks::work_class(mask.query_tiles(tile).size()), tile);
  }
  EXPECT_TRUE(std::ranges::is_sorted(order));
  EXPECT_LT(order.front().first, order.back().first);
}

TEST(MaskPreparation, WritesEveryWord) {
  Random random(0);
  for (int trial = 0; trial < 200; ++trial) {
    EXPECT_EQ(std::ranges::count(PreparedMask(arbitrary_mask(random, 900)).words(), PreparedMask::kPoison),
              0);
  }
}

// The host refuses values like these, but a GPU's kernels meet them unchecked.
std::vector<int64_t> wild_values(Random& random, int count, int tokens) {
  using Limits = std::numeric_limits<int64_t>;
  const std::array<int64_t, 6> extremes = {Limits::min(), -1, 0, kIntMax, int64_t{1} << 32, Limits::max()};
  std::vector<int64_t> values(count);
  for (int64_t& value : values) {
    value = random.between(0, 3) == 0 ? extremes[random.between(0, 5)] : random.between(0, tokens);
  }
  return values;
}

TEST(MaskPreparation, AnyOffsetsGiveADocumentThatHoldsTheToken) {
  Random random(0);
  for (int trial = 0; trial < 500; ++trial) {
    const int tokens = random.between(1, 100);
    const int documents = random.between(0, 9);
    const std::vector<int64_t> offsets = wild_values(random, documents + 1, tokens);
    const masks::OffsetTable table = {{offsets.data(), {0, 1}, 8}, documents, tokens};
    for (int token = 0; token < tokens; ++token) {
      ASSERT_LT(table.find(0, token), documents);
      const Range document = table.document(0, token);
      ASSERT_TRUE(Range(0, tokens).contains(document));
      ASSERT_EQ(document.contains({token, token + 1}), table.find(0, token) >= 0);
    }
  }
}

TEST(MaskPreparation, AnyLengthsGiveRisingOffsetsWithinTheTokens) {
  Random random(0);
  for (int trial = 0; trial < 500; ++trial) {
    const int tokens = trial % 2 == 0 ? random.between(0, 100) : kMaxTokens;
    const int count = random.between(0, 9);
    const std::vector<int64_t> lengths = wild_values(random, count, tokens);
    std::vector<int> offsets(count + 1, -1);
    Cpu::run(masks::SumLengths{{lengths.data(), {0, 1}, 8}, 1, count, 1, tokens, offsets.data()});
    ASSERT_EQ(offsets.front(), 0);
    ASSERT_LE(offsets.back(), tokens);
    ASSERT_TRUE(std::ranges::is_sorted(offsets));
  }
}

TEST(MaskPreparation, RefusesStorageAndWorkspaceThatDoNotFit) {
  std::array<int, 2> lengths = {3, 4};
  std::array<int64_t, 1> lengths_shape = {2};
  const masks::Documents documents = {.lengths = int32_tensor(lengths.data(), lengths_shape), .tokens = 7};
  std::vector<int> words(mask_words(7, 7) + 1);
  std::vector<char> scratch(masks::check(documents).workspace_bytes);
  const Workspace workspace = {scratch.data(), scratch.size()};

  std::array<int64_t, 3> shape = {1, 1, mask_words(7, 7)};
  const Tensor storage = int32_tensor(words.data(), shape);
  EXPECT_EQ(masks::prepare(documents, storage, workspace, nullptr).key_length, 7);
  EXPECT_THROW(masks::prepare(documents, storage, {scratch.data(), scratch.size() - 1}, nullptr),
               InvalidArgument);
  EXPECT_THROW(masks::prepare(documents, int32_tensor(words.data() + 1, shape), workspace, nullptr),
               InvalidArgument);
  --shape[2];
  EXPECT_THROW(masks::prepare(documents, storage, workspace, nullptr), InvalidArgument);
}

}  // namespace
}  // namespace tilesieve::fixtures
