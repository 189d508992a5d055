// Assigns chunks of queries to ranks.
#include <algorithm>
#include <numeric>
#include <tuple>

#include "masks/mask.h"
#include "runtime/check.h"
#include "tilesieve/parallel.h"

namespace tilesieve::parallel {
namespace {

using runtime::require;
using Work = std::span<const int64_t>;

constexpr double kTolerance = 0.005;
constexpr int kOutlierFactor = 4;
// What loading and storing a tile of queries costs, in tiles of keys.
constexpr int kTileOverhead = 3;
// Larger exchanges are tried while a rank has no more ways to pick its side of one.
constexpr double kMostSubsets = 4096;

struct Subset {
  int64_t work;
  std::vector<int> places;  // in a rank's chunks
};

class Assignment {
 public:
  Assignment(Work work, int ranks) : work_(work), chunks_(ranks), pinned_(ranks), loads_(ranks) {}

  void give_greedily() {
    const std::vector<int> order = heaviest_first();
    const std::size_t share = work_.size() / ranks();
    for (std::size_t given = 0; given < order.size(); ++given)
      give(order[given],
           lightest([&](int rank) { return given >= share * ranks() || chunks_[rank].size() < share; }));
  }

  // But for the outliers, which are dealt out once and for all: exchanges would get stuck on them.
  void give_in_order() {
    const std::size_t count = work_.size();
    const auto has_room = [&](int rank) {
      return chunks_[rank].size() < (rank + 1) * count / ranks() - rank * count / ranks();
    };
    const int64_t usual = std::reduce(work_.begin(), work_.end()) / std::max<int64_t>(std::ssize(work_), 1);
    const auto is_outlier = [&](int chunk) { return work_[chunk] > kOutlierFactor * usual; };
    for (const int chunk : heaviest_first()) {
      if (!is_outlier(chunk)) break;
      const int rank = lightest(has_room);
      give(chunk, rank);
      ++pinned_[rank];
    }
    for (int chunk = 0, rank = 0; chunk < std::ssize(work_); ++chunk) {
      if (is_outlier(chunk)) continue;
      while (!has_room(rank)) ++rank;
      give(chunk, rank);
    }
  }

  // Small exchanges first, since they move fewer tokens from their neighbours.
  void refine(double tolerance) {
    const int64_t enough = std::max(bound(), static_cast<int64_t>(mean() * (1 + tolerance)));
    int size = 1;
    while (heaviest_load() > enough && may_exchange(size)) size = exchange(size) ? 1 : size + 1;
  }

  int64_t heaviest_load() const { return std::ranges::max(loads_); }
  double mean() const { return static_cast<double>(total()) / ranks(); }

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

  std::vector<int> heaviest_first() const {
    std::vector<int> order(work_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int chunk) { return work_[chunk]; });
    return order;
  }

  int lightest(const auto& has_room) const {
    int best = -1;
    for (int rank = 0; rank < ranks(); ++rank) {
      if (has_room(rank) && (best < 0 || loads_[rank] < loads_[best])) best = rank;
    }
    return best;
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
        for (int place = places.empty() ? pinned_[rank] : places.back() + 1;
             place < std::ssize(chunks_[rank]); ++place) {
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
    std::vector<int> partners(ranks());
    std::iota(partners.begin(), partners.end(), 0);
    std::ranges::stable_sort(partners, {}, [&](int rank) { return loads_[rank]; });
    for (const int light : partners) {
      const int64_t gap = loads_[heavy] - loads_[light];
      const std::vector<Subset> returns = subsets(light, size);
      int64_t best_gain = 0;
      std::pair<const Subset*, const Subset*> best;
      for (const Subset& offer : offers) {
        const auto near = std::ranges::lower_bound(returns, offer.work - gap / 2, {}, &Subset::work);
        for (auto other = near - (near != returns.begin()); other != returns.end() && other <= near;
             ++other) {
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
  std::vector<int> pinned_;  // how many of a rank's first chunks stay
  std::vector<int64_t> loads_;
};

void check(Work work, int ranks) {
  constexpr int64_t kMostWork = int64_t{1} << 38;
  constexpr int kMostChunks = kMaxTokens / kMaskBlock;
  require(ranks >= 1, "there are ", ranks, " ranks, but there must be at least one");
  require(std::ssize(work) <= kMostChunks, "there are ", work.size(), " chunks, but at most ", kMostChunks,
          " may be");
  for (const int64_t each : work)
    require(each >= 0 && each <= kMostWork, "a chunk's work is ", each, ", but must be from 0 to ",
            kMostWork);
}

}  // namespace

std::vector<int> assign(Work work, int ranks, Method method) {
  check(work, ranks);
  Assignment assignment(work, ranks);
  if (method == Method::kNearby) {
    assignment.give_in_order();
    assignment.refine(kTolerance);
  } else {
    assignment.give_greedily();
    if (method == Method::kRefined) assignment.refine(0);
  }
  return assignment.owners();
}

// Larger chunks keep more neighbours together, so a smaller size has to gain more than the tolerance.
Balance balance(Work tiles, int64_t distinct_masks, int ranks) {
  check(tiles, ranks);
  Balance best;
  double best_load = 0;
  for (const int tiles_per_chunk : {4, 2, 1}) {
    // Where chunks are few, one more or less would unbalance the rest of the model.
    constexpr int kFewestUnevenChunks = 32;
    const int64_t chunks = ceil_div<int64_t>(std::ssize(tiles), tiles_per_chunk);
    if (tiles_per_chunk > 1 && chunks % ranks != 0 && chunks / ranks < kFewestUnevenChunks) continue;

    std::vector<int64_t> work(chunks);
    for (int tile = 0; tile < std::ssize(tiles); ++tile)
      work[tile / tiles_per_chunk] += tiles[tile] + kTileOverhead * distinct_masks;
    Assignment assignment(work, ranks);
    assignment.give_in_order();
    assignment.refine(kTolerance);
    const auto load = static_cast<double>(assignment.heaviest_load());
    if (best.owners.empty() || load * (1 + kTolerance) < best_load) {
      best = {tiles_per_chunk * kMaskBlock, assignment.owners()};
      best_load = load;
    }
    if (best_load <= assignment.mean() * (1 + kTolerance)) break;
  }
  return best;
}

}  // namespace tilesieve::parallel
