// RMSNorm.
#pragma once

#include <tilesieve/norm.h>

#include "device.h"
#include "values.h"

namespace norm {

constexpr int kRows = 32;
constexpr int kWidth = 4096;
constexpr double kEps = 1e-6;

struct Inputs {
  std::vector<BFloat16> x = random_values(kRows * kWidth);
  std::vector<BFloat16> weight = random_values(kWidth);
};

inline std::vector<BFloat16> run(Device& device, const Inputs& given) {
  const tilesieve::RmsNorm rms = {.x = device.upload(given.x, {kRows, kWidth}),
                                  .weight = device.upload(given.weight, {kWidth}),
                                  .eps = kEps};
  const tilesieve::Tensor out = device.empty<BFloat16>({kRows, kWidth});
  tilesieve::rms_norm_forward(rms, /*residual=*/std::nullopt, out, device.stream());
  return device.download<BFloat16>(out);
}

inline bool check(Device& device) {
  const Inputs given;
  std::vector<double> expected;
  for (int start = 0; start < kRows * kWidth; start += kWidth) {
    double squares = 0;
    for (int i = 0; i < kWidth; ++i) squares += std::pow(given.x[start + i].value(), 2);
    const double root = std::sqrt(squares / kWidth + kEps);
    for (int i = 0; i < kWidth; ++i) {
      expected.push_back(given.weight[i].value() * given.x[start + i].value() / root);
    }
  }
  return matches("norm", run(device, given), expected, kWidth);
}

}  // namespace norm
