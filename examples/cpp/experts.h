// A mixture-of-experts layer, from weights in the form that checkpoints hold.
#pragma once

#include <tilesieve/moe.h>

#include <array>

#include "device.h"
#include "values.h"

namespace experts {

constexpr int kExperts = 4;
constexpr int kHidden = 256;
constexpr int kInner = 128;
constexpr int kTokens = 24;
constexpr int kTopK = 2;
constexpr float kAlpha = 1.0F / 32;  // the reciprocal of the weights' global scale

// A random matrix for each expert: its bytes, and the numbers that they stand for.
struct Weights {
  Weights(int rows, int columns) : rows(rows), columns(columns) {
    for (int block = 0; block < kExperts * rows * columns / 32; ++block) {
      const int exponent = -random_below(3);
      scales.push_back((7 + exponent) << 3);  // a power of two in e4m3
      const double scale = std::ldexp(kAlpha, exponent);
      for (int half = 0; half < 2; ++half) {
        const int low = append_four_pairs(scale);
        mask.push_back(low | append_four_pairs(scale) << 4);
      }
    }
  }

  // Returns their nibble of the mask.
  int append_four_pairs(double scale) {
    constexpr std::array kSurvivors = {0b0011, 0b0101, 0b0110, 0b1001, 0b1010, 0b1100};
    constexpr std::array kE2m1 = {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
    const int survivors = kSurvivors[random_below(6)];
    for (int pair = 0; pair < 4; ++pair) {
      const int codes = (survivors >> pair & 1) != 0 ? values.emplace_back(random_below(256)) : 0;
      for (const int code : {codes & 15, codes >> 4}) {
        dense.push_back((code < 8 ? scale : -scale) * kE2m1[code % 8]);
      }
    }
    return survivors;
  }

  double row_times(int expert, int row, const std::vector<double>& x) const {
    double sum = 0;
    for (int i = 0; i < columns; ++i) sum += dense[(expert * rows + row) * columns + i] * x[i];
    return sum;
  }

  int rows;
  int columns;
  std::vector<std::uint8_t> values;
  std::vector<std::uint8_t> mask;
  std::vector<std::uint8_t> scales;
  std::vector<double> dense;
};

struct Inputs {
  Inputs() {
    for (int route = 0; route < kTokens * kTopK; ++route) {
      ids.push_back(random_below(kExperts));
      shares.push_back(static_cast<float>(1 + random_below(8)) / 8);
    }
  }

  Weights gate_up{2 * kInner, kHidden};  // 32 gate rows, then their 32 up rows, and so on
  Weights down{kHidden, kInner};
  std::vector<BFloat16> x = random_values(kTokens * kHidden);
  std::vector<std::int32_t> ids;
  std::vector<float> shares;
};

// Weights are packed once, when a model is loaded.
inline tilesieve::PackedWeights pack(Device& device, const Weights& weights) {
  const std::int64_t rows = weights.rows;
  const std::int64_t columns = weights.columns;
  const tilesieve::SparseWeights stored = {
      .values = device.upload(weights.values, {kExperts, rows, columns / 4}),
      .mask = device.upload(weights.mask, {kExperts, rows, columns / 16}),
      .scales = device.upload(weights.scales, {kExperts, rows, columns / 32})};
  const auto bytes = [&](const auto& shape) {
    return device.empty<std::uint8_t>({shape[0], shape[1], shape[2]});
  };
  const tilesieve::PackedShapes shapes = tilesieve::packed_shapes(kExperts, rows, columns);
  const tilesieve::PackedWeights packed = {.codes = bytes(shapes.codes),
                                           .positions = bytes(shapes.positions),
                                           .scales = bytes(shapes.scales),
                                           .rows = rows,
                                           .columns = columns};
  tilesieve::pack_weights(stored, packed, device.stream());
  return packed;
}

inline std::vector<BFloat16> run(Device& device, const Inputs& given) {
  const tilesieve::Tensor alphas = device.upload(std::vector(kExperts, kAlpha), {kExperts});
  const tilesieve::Experts layer = {.gate_up = pack(device, given.gate_up),
                                    .down = pack(device, given.down),
                                    .gate_alphas = alphas,
                                    .up_alphas = alphas,
                                    .down_alphas = alphas};
  const tilesieve::RoutedTokens tokens = {.x = device.upload(given.x, {kTokens, kHidden}),
                                          .ids = device.upload(given.ids, {kTokens, kTopK}),
                                          .weights = device.upload(given.shares, {kTokens, kTopK})};
  const tilesieve::Tensor out = device.empty<BFloat16>({kTokens, kHidden});
  const tilesieve::Workspace workspace = device.workspace(tilesieve::experts_workspace(layer, tokens));
  tilesieve::experts_forward(layer, tokens, out, workspace, device.stream());
  return device.download<BFloat16>(out);
}

inline bool check(Device& device) {
  const Inputs given;
  std::vector<double> expected(given.x.size());
  for (int route = 0; route < kTokens * kTopK; ++route) {
    const int start = route / kTopK * kHidden;
    const int expert = given.ids[route];
    std::vector<double> x(kHidden);
    for (int i = 0; i < kHidden; ++i) x[i] = given.x[start + i].value();
    std::vector<double> inner(kInner);
    for (int i = 0; i < kInner; ++i) {
      const int gate_row = i / 32 * 64 + i % 32;
      const double gate = given.gate_up.row_times(expert, gate_row, x);
      inner[i] = gate / (1 + std::exp(-gate)) * given.gate_up.row_times(expert, gate_row + 32, x);
    }
    for (int i = 0; i < kHidden; ++i) {
      expected[start + i] += given.shares[route] * given.down.row_times(expert, i, inner);
    }
  }
  return matches("experts", run(device, given), expected, kHidden);
}

}  // namespace experts
