// What the two ways of dealing out chunks share.
#pragma once

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "masks/mask.h"
#include "runtime/check.h"

namespace tilesieve::parallel {

using Work = std::span<const int64_t>;

inline void check_work(Work work, int ranks) {
  using runtime::require;
  constexpr int64_t kMostWork = int64_t{1} << 38;
  constexpr int kMostChunks = kMaxTokens / kMaskBlock;
  require(ranks >= 1, "there are ", ranks, " ranks, but there must be at least one");
  require(std::ssize(work) <= kMostChunks, "there are ", work.size(), " chunks, but there may be ",
          kMostChunks);
  for (const int64_t each : work)
    require(each >= 0 && each <= kMostWork, "a chunk's work is ", each, ", but must be from 0 to ",
            kMostWork);
}

// The numbers of the values, with ties in order.
std::vector<int> sorted_by(Work values, auto comes_first) {
  std::vector<int> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, comes_first, [&](int index) { return values[index]; });
  return order;
}

inline std::vector<int> heaviest_first(Work work) { return sorted_by(work, std::greater()); }
inline std::vector<int> lightest_first(Work work) { return sorted_by(work, std::less()); }

int lightest(Work loads, const auto& has_room) {
  int best = -1;
  for (int rank = 0; rank < std::ssize(loads); ++rank) {
    if (has_room(rank) && (best < 0 || loads[rank] < loads[best])) best = rank;
  }
  return best;
}

}  // namespace tilesieve::parallel
