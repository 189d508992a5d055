// Routing against a linear search, and on integers that make no sense.
#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <random>
#include <vector>

#include "norm/params.h"

namespace tilesieve::norm {
namespace {

constexpr int kNone = Routing::kNoExpert;

template <class Integer>
class NormRouting : public testing::Test {
 protected:
  using List = std::vector<Integer>;
  static constexpr Integer kLowest = std::numeric_limits<Integer>::min();
  static constexpr Integer kHighest = std::numeric_limits<Integer>::max();

  static Integers view(const List& list) {
    return {list.data(), static_cast<int>(list.size()), sizeof(Integer) == 8};
  }

  static Routing sorted(const List& offsets, int first_expert) {
    return {.kind = Routing::Kind::kSorted,
            .experts = first_expert + view(offsets).count + 2,
            .first_expert = first_expert,
            .offsets = view(offsets)};
  }

  static std::vector<int> experts_of(const Routing& routing, int rows) {
    std::vector<int> experts;
    for (int row = 0; row < rows; ++row) {
      experts.push_back(routing.expert(row));
      EXPECT_EQ(routing.has_expert(row), experts.back() != kNone) << "row " << row;
    }
    return experts;
  }

  int up_to(int most) { return std::uniform_int_distribution(0, most)(random_); }

 private:
  std::mt19937 random_{5};  // NOLINT(bugprone-random-generator-seed): failures must repeat
};

using IntegerTypes = testing::Types<int, int64_t>;
TYPED_TEST_SUITE(NormRouting, IntegerTypes);

TYPED_TEST(NormRouting, SortedRowsAreInTheFirstGroupThatEndsAfterThem) {
  for (int trial = 0; trial < 2000; ++trial) {
    const int rows = this->up_to(40);
    const int first_expert = this->up_to(3);
    typename TestFixture::List offsets(trial % 35);
    for (auto& end : offsets) end = this->up_to(rows);
    std::ranges::sort(offsets);
    const Routing routing = this->sorted(offsets, first_expert);

    std::vector<int> expected;
    for (int row = 0; row < rows; ++row) {
      const auto group = std::ranges::find_if(offsets, [&](auto end) { return row < end; });
      expected.push_back(group == offsets.end() ? kNone : first_expert + (group - offsets.begin()));
    }
    ASSERT_EQ(this->experts_of(routing, rows), expected);

    std::vector<int> from_ranges(rows, kNone);
    for (int expert = 0; expert < routing.experts; ++expert) {
      const auto [begin, end] = routing.rows_of(expert, rows);
      ASSERT_EQ(end - begin, std::ranges::count(expected, expert));
      for (int row = begin; row < end; ++row) from_ranges.at(row) = expert;
    }
    ASSERT_EQ(from_ranges, expected);
  }
}

TYPED_TEST(NormRouting, WildOffsetsGiveAnswersInBounds) {
  constexpr int kRows = 20;
  const typename TestFixture::List wild = {this->kLowest, -1, 0, 3, 11, kRows, kRows + 1, this->kHighest};
  for (int trial = 0; trial < 2000; ++trial) {
    typename TestFixture::List offsets(1 + trial % 9);
    for (auto& end : offsets) end = wild[this->up_to(7)];
    const Routing routing = this->sorted(offsets, 2);
    for (const int expert : this->experts_of(routing, kRows))
      ASSERT_TRUE(expert == kNone || (expert >= 2 && expert < 2 + routing.offsets.count)) << expert;
    for (int expert = 0; expert < routing.experts; ++expert) {
      const auto [begin, end] = routing.rows_of(expert, kRows);
      ASSERT_TRUE(std::min(begin, end) >= 0 && std::max(begin, end) <= kRows) << begin << " to " << end;
    }
  }
}

TYPED_TEST(NormRouting, IdsOutsideTheExpertsOrTheMapHaveNone) {
  const TypeParam one_if_cut = this->kLowest + 1;  // to 32 bits
  const typename TestFixture::List ids = {2, 0, -1, 3, 1, 4, 5, one_if_cut, this->kHighest};
  Routing routing = {.kind = Routing::Kind::kUnsorted, .experts = 3, .ids = this->view(ids)};
  EXPECT_EQ(this->experts_of(routing, 9), (std::vector{2, 0, kNone, kNone, 1, kNone, kNone, kNone, kNone}));

  routing.mapped = true;
  EXPECT_EQ(this->experts_of(routing, 9), std::vector(9, kNone));
  const typename TestFixture::List map = {3, 2, one_if_cut, 0, 1};
  routing.expert_map = this->view(map);
  EXPECT_EQ(this->experts_of(routing, 9), (std::vector{kNone, kNone, kNone, 0, 2, 1, kNone, kNone, kNone}));
}

}  // namespace
}  // namespace tilesieve::norm
