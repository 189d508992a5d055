// Random neighborhoods, and their definition stated apart from the mask type.
#pragma once

#include <algorithm>
#include <array>
#include <random>
#include <sstream>
#include <vector>

#include "attention/box_plan.h"

namespace tilesieve::testing {

// Queries of a dilation group share a window in runs of `stride`. The window lies around the run's leader,
// or ends at it if the axis is causal.
inline bool sees_along(const WindowAxis& axis, int query, int key) {
  const int dilation = axis.dilation;
  const int stride = axis.stride;
  if (query % dilation != key % dilation) return false;
  const int members = (axis.length - 1 - query % dilation) / dilation + 1;
  const int i = query / dilation;
  const int j = key / dilation;
  const int run = i - i % stride;
  if (axis.causal) return j <= i && j > std::min(run + stride, members) - 1 - axis.window;
  const int leader = std::min(run + stride / 2, members - 1);
  const int centre = std::clamp(leader, axis.window / 2, members - 1 - (axis.window - 1) / 2);
  return j >= centre - axis.window / 2 && j <= centre + (axis.window - 1) / 2;
}

inline std::array<int, kGridAxes> coordinates(const Neighborhood& grid, int token) {
  const int width = grid.axes[0].length;
  const int height = grid.axes[1].length;
  return {token % width, token / width % height, token / width / height};
}

// Whether or not the key is present.
inline bool in_window(const Neighborhood& grid, int query, int key) {
  if (key >= grid.tokens()) return true;
  const auto from = coordinates(grid, query);
  const auto to = coordinates(grid, key);
  for (int a = 0; a < kGridAxes; ++a) {
    if (!sees_along(grid.axes[a], from.at(a), to.at(a))) return false;
  }
  return true;
}

// A pair's entry in the relative position bias.
inline int bias_entry(const Neighborhood& grid, int query, int key) {
  const auto from = coordinates(grid, query);
  const auto to = coordinates(grid, key);
  int entry = 0;
  for (int a = kGridAxes - 1; a >= 0; --a) {
    const WindowAxis& axis = grid.axes[a];
    entry = entry * (2 * axis.window - 1) + (to.at(a) - from.at(a)) / int{axis.dilation} + axis.window - 1;
  }
  return entry;
}

inline std::string describe(const Neighborhood& grid) {
  std::ostringstream text;
  for (const auto& [length, window, stride, dilation, causal] : grid.axes) {
    text << "{" << length << ", " << window << ", " << stride << ", " << dilation << ", " << causal << "} ";
  }
  text << "+ " << grid.extra_keys;
  return text.str();
}

class GridSource {
 public:
  explicit GridSource(unsigned seed) : random_(seed) {}

  int between(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

  // Of a few hundred tokens. Dilation groups are mostly uneven.
  Neighborhood grid(int rank) {
    constexpr std::array kLongest = {400, 26, 10};
    Neighborhood grid;
    for (int a = 0; a < rank; ++a) {
      WindowAxis& axis = grid.axes[a];
      axis.length = between(1, kLongest.at(rank - 1));
      axis.dilation = between(0, 1) == 0 ? 1 : between(1, std::min(axis.length, 5));
      axis.window = between(1, axis.length / axis.dilation);
      axis.stride = between(0, 1) == 0 ? 1 : between(1, axis.window);
      axis.causal = between(0, 3) == 0;
    }
    return grid;
  }

  // Any shape, and not only those that the planner likes.
  attention::Extents box(int slots, int rank) {
    attention::Extents extents = {1, 1, 1};
    for (; slots > 1; slots /= 2) extents.at(between(0, rank - 1)) *= 2;
    return extents;
  }

  // A quarter are 0.
  std::vector<unsigned char> flags(int count) {
    std::vector<unsigned char> flags(count);
    std::ranges::generate(flags, [&] { return between(0, 3); });
    return flags;
  }

 private:
  std::mt19937 random_;
};

}  // namespace tilesieve::testing
