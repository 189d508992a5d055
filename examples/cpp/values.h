// Random inputs, and the comparison of results with what they should be.
#pragma once

#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "device.h"

// From 0 to limit - 1.
inline int random_below(int limit) {
  static std::mt19937 generator;  // NOLINT(bugprone-random-generator-seed): every run is the same
  return static_cast<int>(generator() % limit);
}

// From -2 to 2.
inline std::vector<BFloat16> random_values(int count) {
  std::vector<BFloat16> values(count);
  for (BFloat16& value : values) value = BFloat16(static_cast<float>(random_below(4001) - 2000) / 1000);
  return values;
}

// Row by row, so that one wrong row cannot hide among the others.
inline bool matches(const char* name, const std::vector<BFloat16>& result,
                    const std::vector<double>& expected, std::size_t width) {
  constexpr double kTolerance = 0.02;  // a few roundings to bfloat16
  double worst = 0;
  for (std::size_t start = 0; start < expected.size(); start += width) {
    double difference = 0;
    double size = 0;
    for (std::size_t i = start; i < start + width; ++i) {
      difference = std::hypot(difference, result[i].value() - expected[i]);
      size = std::hypot(size, expected[i]);
    }
    if (const double error = difference / size; std::isnan(error) || error > worst) worst = error;
  }
  const bool right = worst <= kTolerance;
  std::printf("%-9s  %s: the worst row is off by %.2f%%\n", name, right ? "ok" : "WRONG", 100 * worst);
  return right;
}
