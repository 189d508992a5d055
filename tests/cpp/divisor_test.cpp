#include "common/divisor.h"

#include <gtest/gtest.h>

#include <vector>

#include "mask_fixtures.h"

namespace tilesieve::fixtures {
namespace {

// Powers of two and their neighbours, from 1 to the largest int.
std::vector<int> edges() {
  std::vector<int> values = {kIntMax - 1, kIntMax};
  for (int power = 1; power <= 30; ++power) {
    for (const int step : {-1, 0, 1}) values.push_back((1 << power) + step);
  }
  return values;
}

// Small values are as likely as large ones.
int any_positive(Random& random) { return random.between(1, kIntMax >> random.between(0, 30)); }

// A multiplier that is slightly off first shows just below a large multiple.
testing::AssertionResult divides_like_an_int(int value, std::vector<int> dividends) {
  const int last_multiple = kIntMax / value * value;
  dividends.insert(dividends.end(), {0, value - 1, value, last_multiple - 1, last_multiple, kIntMax});
  const Divisor divisor = value;
  for (const int dividend : dividends) {
    if (dividend / divisor == dividend / value && dividend % divisor == dividend % value) continue;
    return testing::AssertionFailure() << dividend << " by " << value << " gives " << dividend / divisor
                                       << " and leaves " << dividend % divisor;
  }
  return testing::AssertionSuccess();
}

TEST(Divisor, DividesByEverySmallNumber) {
  const std::vector<int> dividends = edges();
  for (int value = 1; value <= 5000; ++value) ASSERT_TRUE(divides_like_an_int(value, dividends));
}

TEST(Divisor, DividesByPowersOfTwoAndTheirNeighbours) {
  for (const int value : edges()) ASSERT_TRUE(divides_like_an_int(value, edges()));
}

TEST(Divisor, DividesRandomNumbers) {
  Random random(1);
  for (int trial = 0; trial < 100000; ++trial) {
    const int value = any_positive(random);
    ASSERT_TRUE(divides_like_an_int(value, {any_positive(random), random.between(0, kIntMax)}));
  }
}

TEST(Divisor, ReadsAsItsValue) {
  for (const int value : {0, 1, 12, kIntMax}) EXPECT_EQ(int{Divisor(value)}, value);
}

TEST(Divisor, IsOneByDefault) {
  EXPECT_EQ(int{Divisor()}, 1);
  EXPECT_EQ(kIntMax / Divisor(), kIntMax);
  EXPECT_EQ(kIntMax % Divisor(), 0);
}

}  // namespace
}  // namespace tilesieve::fixtures
