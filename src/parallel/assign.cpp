// Assigns chunks to ranks by their work alone.
#include <algorithm>
#include <numeric>
#include <tuple>

#include "parallel/work.h"
#include "tilesieve/parallel.h"

namespace tilesieve::parallel {
namespace {

// Larger exchanges are tried while a rank has no more ways to pick its side of one.
constexpr double kMostSubsets = 4096;

struct Subset {
  int64_t work;
  std::vector<int> places;  // in a rank's chunks
};

class Assignment {
 public:
  Assignment(Work work, int ranks) : work_(work), chunks_(ranks), loads_(ranks) {}

  void give_greedily() {
    const std::vector<int> order = heaviest_first(work_);
    const std::size_t share = work_.size() / ranks();
    for (std::size_t given = 0; given < order.size(); ++given)
      give(order[given], lightest(loads_, [&](int rank) {
             return given >= share * ranks() || chunks_[rank].size() < share;
           }));
  }

  // Small exchanges first, since they are the quickest to find.
  void refine() {
    const int64_t enough = bound();
    int size = 1;
    while (loads_[heaviest()] > enough && may_exchange(size)) size = exchange(size) ? 1 : size + 1;
  }

  std::vector<int> owners() const {
    std::vector<int> owners(work_.size());
    for (int rank = 0; rank < ranks(); ++rank) {
      for (const int chunk : chunks_[rank]) owners[chunk] = rank;
    }
    return owners;
  }

 private:
  int ranks() const { return static_cast<int>(loads_.size()); }
  int heaviest() const { return static_cast<int>(std::ranges::max_element(loads_) - loads_.begin()); }
  int64_t total() const { return std::reduce(loads_.begin(), loads_.end()); }
  int64_t bound() const {
    return std::max(ceil_div<int64_t>(total(), ranks()), work_.empty() ? 0 : std::ranges::max(work_));
  }

  void give(int chunk, int rank) {
    chunks_[rank].push_back(chunk);
    loads_[rank] += work_[chunk];
  }

  bool may_exchange(int size) const {
    const int count = static_cast<int>(ceil_div<int64_t>(std::ssize(work_), ranks()));
    double ways = 1;
    for (int taken = 0; taken < size; ++taken) ways *= static_cast<double>(count - taken) / (taken + 1);
    return size == 1 || (2 * size <= count && ways <= kMostSubsets);
  }

  // Lightest first.
  std::vector<Subset> subsets(int rank, int size) const {
    std::vector<Subset> all = {{}};
    for (int taken = 0; taken < size; ++taken) {
      std::vector<Subset> longer;
      for (const auto& [work, places] : all) {
        for (int place = places.empty() ? 0 : places.back() + 1; place < std::ssize(chunks_[rank]); ++place) {
          longer.push_back({work + work_[chunks_[rank][place]], places});
          longer.back().places.push_back(place);
        }
      }
      all = std::move(longer);
    }
    std::ranges::stable_sort(all, {}, &Subset::work);
    return all;
  }

  // Of so many chunks, between the heaviest rank and the lightest with which one helps. It is the exchange
  // that leaves the two most even.
  bool exchange(int size) {
    const int heavy = heaviest();
    const std::vector<Subset> offers = subsets(heavy, size);
    for (const int light : lightest_first(loads_)) {
      const int64_t gap = loads_[heavy] - loads_[light];
      const std::vector<Subset> returns = subsets(light, size);
      int64_t best_gain = 0;
      std::pair<const Subset*, const Subset*> best;
      for (const Subset& offer : offers) {
        const auto near = std::ranges::lower_bound(returns, offer.work - gap / 2, {}, &Subset::work);
        const auto below = near == returns.begin() ? near : near - 1;
        for (auto other = below; other != returns.end() && other <= near; ++other) {
          const int64_t moved = offer.work - other->work;
          const int64_t gain = std::min(moved, gap - moved);
          if (gain > best_gain) std::tie(best_gain, best) = std::pair(gain, std::pair(&offer, &*other));
        }
      }
      if (best_gain == 0) continue;
      const auto [offer, other] = best;
      for (int i = 0; i < size; ++i)
        std::swap(chunks_[heavy][offer->places[i]], chunks_[light][other->places[i]]);
      loads_[heavy] -= offer->work - other->work;
      loads_[light] += offer->work - other->work;
      return true;
    }
    return false;
  }

  Work work_;
  std::vector<std::vector<int>> chunks_;
  std::vector<int64_t> loads_;
};

}  // namespace

std::vector<int> assign(Work work, int ranks, Method method) {
  check_work(work, ranks);
  Assignment assignment(work, ranks);
  assignment.give_greedily();
  if (method == Method::kRefined) assignment.refine();
  return assignment.owners();
}

}  // namespace tilesieve::parallel
