// Sums the gradient of the relative position bias in an order that does not depend on the threads.
#pragma once

#include <algorithm>

#include "attention/cpu/arena.h"
#include "attention/cpu/tokens.h"

namespace tilesieve::attention::cpu {

// Each head's query tiles are cut into shares. One worker takes a whole share, which has sums of its own.
class BiasSums {
 public:
  BiasSums(Arena& arena, const Problem& problem, int query_tiles)
      : problem_(problem),
        entries_(problem.bias != nullptr ? problem.neighborhood.offsets() : 0),
        shares_(entries_ > 0 ? std::min(query_tiles, shares_wanted(problem)) : query_tiles),
        sums_(arena.take<double>(entries_ * problem.batch * problem.heads * shares_)) {}

  int shares() const { return shares_; }

  double* cleared(Head head, int share) const {
    std::fill_n(of(head, share), entries_, 0.0);
    return of(head, share);
  }

  template <class T>
  void total(T* d_bias) const {
    for_each_item(1, problem_.heads, 1, [&](Head head, int /*rank*/, int /*worker*/) {
      for (std::int64_t entry = 0; entry < entries_; ++entry) {
        double sum = 0;
        for (head.batch = 0; head.batch < problem_.batch; ++head.batch) {
          for (int share = 0; share < shares_; ++share) sum += of(head, share)[entry];
        }
        d_bias[head.index * entries_ + entry] = static_cast<T>(sum);
      }
    });
  }

 private:
  // Enough in all to keep a large machine busy.
  static int shares_wanted(const Problem& problem) {
    constexpr std::int64_t kItems = 128;
    return static_cast<int>(
        ceil_div(kItems, std::max<std::int64_t>(std::int64_t{problem.batch} * problem.heads, 1)));
  }

  double* of(Head head, int share) const {
    return sums_ + ((std::int64_t{head.batch} * problem_.heads + head.index) * shares_ + share) * entries_;
  }

  const Problem& problem_;
  std::int64_t entries_;
  int shares_;
  double* sums_;
};

}  // namespace tilesieve::attention::cpu
