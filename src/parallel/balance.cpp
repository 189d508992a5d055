// Deals chunks of queries out to ranks, minding the keys that each must then fetch.
#include <array>

#include "masks/plane_writer.h"
#include "parallel/work.h"
#include "tilesieve/parallel.h"

namespace tilesieve::parallel {
namespace {

constexpr double kTolerance = 0.005;
constexpr int kOutlierFactor = 4;

// In the time of one tile, as fitted to an H100. Each round after a rank's first is another pass over its
// queries.
constexpr int kQueryCost = 3;  // for each tile of queries
constexpr int kRoundCost = 7;  // likewise
constexpr int kFetchCost = 2;  // for each tile of keys

struct Chunk {
  Range tiles;
  TileRuns reach;
  int64_t work;
};

// A rank's chunks, and what it would cost to gain or to lose one.
class Share {
 public:
  explicit Share(int tiles) : owned_(tiles), reach_edges_(tiles + 1) {}

  void add(const Chunk& chunk) { change(chunk, 1); }
  void remove(const Chunk& chunk) { change(chunk, -1); }

  // Must follow any change. Returns the rank's time, with fetching counted `weight` times.
  int64_t settle(int64_t weight) {
    fetch_cost_ = kFetchCost * weight;
    unreached_.assign(1, 0);
    reached_once_.assign(1, 0);
    reached_.assign(1, 0);
    int readers = 0;
    int fetched = 0;
    int held = 0;
    for (std::size_t tile = 0; tile < owned_.size(); ++tile) {
      readers += reach_edges_[tile];
      const int remote = owned_[tile] == 0 ? 1 : 0;
      held += owned_[tile];
      fetched += readers > 0 ? remote : 0;
      unreached_.push_back(unreached_.back() + (readers == 0 ? remote : 0));
      reached_once_.push_back(reached_once_.back() + (readers == 1 ? remote : 0));
      reached_.push_back(reached_.back() + (readers > 0 ? 1 : 0));
    }
    const int later_rounds = fetched > held ? ceil_div(fetched - held, kLaterRoundFactor * held) : 0;
    return work_ + fetch_cost_ * fetched + kRoundCost * weight * held * later_rounds;
  }

  // Estimates, since a chunk gained and one lost may reach the same keys.
  int64_t cost_of_adding(const Chunk& chunk) const {
    return chunk.work +
           fetch_cost_ * (among(unreached_, chunk.reach) - (chunk.tiles.end - chunk.tiles.begin));
  }
  int64_t gain_of_removing(const Chunk& chunk) const {
    return chunk.work + fetch_cost_ * (among(reached_once_, chunk.reach) -
                                       (reached_[chunk.tiles.end] - reached_[chunk.tiles.begin]));
  }

 private:
  static int among(const std::vector<int>& before, TileRuns runs) {
    return before[runs.gap_begin] - before[runs.begin] + before[runs.end] - before[runs.gap_end];
  }

  void change(const Chunk& chunk, int sign) {
    work_ += sign * chunk.work;
    for (int tile = chunk.tiles.begin; tile < chunk.tiles.end; ++tile) owned_[tile] += sign;
    for (const int begin : {chunk.reach.begin, chunk.reach.gap_end}) reach_edges_[begin] += sign;
    for (const int end : {chunk.reach.gap_begin, chunk.reach.end}) reach_edges_[end] -= sign;
  }

  int64_t fetch_cost_ = 0;
  int64_t work_ = 0;
  std::vector<int> owned_;
  std::vector<int> reach_edges_;  // how the number of chunks that reach a tile changes there
  // How many such tiles come before each. The first two count only those of other ranks.
  std::vector<int> unreached_;
  std::vector<int> reached_once_;
  std::vector<int> reached_;
};

// Starts from consecutive parts, and exchanges chunks of the slowest rank.
class Deal {
 public:
  Deal(std::vector<Chunk> chunks, int tiles, int ranks)
      : chunks_(std::move(chunks)),
        owners_(chunks_.size()),
        shares_(ranks, Share(tiles)),
        movable_(ranks),
        loads_(ranks) {
    deal_in_order();
  }

  void improve(int64_t fetch_weight) {
    fetch_weight_ = fetch_weight;
    for (std::size_t rank = 0; rank < loads_.size(); ++rank)
      loads_[rank] = shares_[rank].settle(fetch_weight);
    keep();
    // An exchange that leaves another rank as slow only adds traffic, unless more follow.
    while (!is_even() && exchange()) {
      if (static_cast<double>(slowest()) * (1 + kTolerance / 5) < static_cast<double>(kept_slowest_)) keep();
    }
  }

  const std::vector<int>& owners() const { return kept_owners_; }
  int64_t time() const { return kept_slowest_; }

  bool is_even() const {
    const auto total = static_cast<double>(std::reduce(loads_.begin(), loads_.end()));
    return static_cast<double>(slowest() * std::ssize(loads_)) <= total * (1 + kTolerance);
  }

 private:
  struct Exchange {
    int64_t slower;  // of the two ranks afterwards
    int* given;
    int* taken;
  };

  int64_t slowest() const { return std::ranges::max(loads_); }

  void keep() {
    kept_owners_ = owners_;
    kept_slowest_ = slowest();
  }

  // Outliers are dealt out first and for good, since exchanges would get stuck on them.
  void deal_in_order() {
    std::vector<int64_t> work(chunks_.size());
    std::ranges::transform(chunks_, work.begin(), &Chunk::work);
    const int64_t count = std::ssize(work);
    const int64_t ranks = std::ssize(loads_);
    const int64_t total = std::reduce(work.begin(), work.end());
    const auto is_outlier = [&](int chunk) { return work[chunk] > kOutlierFactor * (total / count); };
    std::vector<int64_t> held(ranks);
    const auto has_room = [&](int rank) {
      return held[rank] < (rank + 1) * count / ranks - rank * count / ranks;
    };
    const auto give = [&](int chunk, int rank) {
      owners_[chunk] = rank;
      shares_[rank].add(chunks_[chunk]);
      loads_[rank] += work[chunk];
      ++held[rank];
    };

    for (const int chunk : heaviest_first(work)) {
      if (is_outlier(chunk)) give(chunk, lightest(loads_, has_room));
    }
    for (int chunk = 0, rank = 0; chunk < count; ++chunk) {
      if (is_outlier(chunk)) continue;
      while (!has_room(rank)) ++rank;
      give(chunk, rank);
      movable_[rank].push_back(chunk);
    }
  }

  // With the quickest rank for which there is one that helps.
  bool exchange() {
    const std::vector<int> order = lightest_first(loads_);
    const int slow = order.back();
    const int64_t before = loads_[slow];
    for (const int quick : std::span(order).first(order.size() - 1)) {
      for (const Exchange& each : likeliest(slow, quick)) {
        swap(*each.given, *each.taken);
        if (std::max(loads_[slow], loads_[quick]) < before) return true;
        swap(*each.given, *each.taken);
      }
    }
    return false;
  }

  std::vector<Exchange> likeliest(int slow, int quick) {
    constexpr std::size_t kMostTried = 8;
    std::vector<std::array<int64_t, 2>> if_taken;  // what each of the quick rank's chunks does to the two
    for (const int chunk : movable_[quick])
      if_taken.push_back(
          {shares_[slow].cost_of_adding(chunks_[chunk]), -shares_[quick].gain_of_removing(chunks_[chunk])});

    std::vector<Exchange> best;
    int64_t limit = loads_[slow];
    for (int& given : movable_[slow]) {
      const int64_t slow_load = loads_[slow] - shares_[slow].gain_of_removing(chunks_[given]);
      const int64_t quick_load = loads_[quick] + shares_[quick].cost_of_adding(chunks_[given]);
      for (std::size_t place = 0; place < if_taken.size(); ++place) {
        const int64_t slower = std::max(slow_load + if_taken[place][0], quick_load + if_taken[place][1]);
        if (slower >= limit) continue;
        best.insert(std::ranges::upper_bound(best, slower, {}, &Exchange::slower),
                    {slower, &given, &movable_[quick][place]});
        if (best.size() <= kMostTried) continue;
        limit = best.back().slower;
        best.pop_back();
      }
    }
    return best;
  }

  void swap(int& first, int& second) {
    for (const auto& [lost, gained] : {std::pair(first, second), std::pair(second, first)}) {
      Share& share = shares_[owners_[lost]];
      share.remove(chunks_[lost]);
      share.add(chunks_[gained]);
      loads_[owners_[lost]] = share.settle(fetch_weight_);
    }
    std::swap(owners_[first], owners_[second]);
    std::swap(first, second);
  }

  std::vector<Chunk> chunks_;
  std::vector<int> owners_;
  std::vector<Share> shares_;
  std::vector<std::vector<int>> movable_;
  std::vector<int64_t> loads_;
  std::vector<int> kept_owners_;
  int64_t kept_slowest_ = 0;
  int64_t fetch_weight_ = 0;
};

std::vector<TileRuns> checked_runs(Work reach, int64_t tiles) {
  runtime::require(std::ssize(reach) == 4 * tiles, "reach has ", reach.size(),
                   " numbers, but needs four for each of ", tiles, " tiles");
  std::vector<TileRuns> runs;
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const Work edges = reach.subspan(4 * tile, 4);
    runtime::require(edges[0] >= 0 && std::ranges::is_sorted(edges) && edges[3] <= tiles, "reach has ",
                     runtime::Shape{edges}, ", but must rise from 0 to at most ", tiles);
    const auto edge = [&](int index) { return static_cast<int>(edges[index]); };
    runs.push_back({edge(0), edge(1), edge(2), edge(3)});
  }
  return runs;
}

}  // namespace

Balance balance(Work tiles, Work reach, int64_t distinct_masks, int ranks) {
  check_work(tiles, ranks);
  runtime::require(distinct_masks >= 0 && distinct_masks <= kMaxTokens, "distinct_masks is ", distinct_masks,
                   ", but must be from 0 to ", kMaxTokens);
  const auto count = static_cast<int>(tiles.size());
  const std::vector<TileRuns> runs = checked_runs(reach, count);
  Balance best;
  double best_time = 0;
  for (const int size : {4, 2, 1}) {
    // Where chunks are few, one more or less would unbalance the rest of the model.
    constexpr int kFewestUnevenChunks = 32;
    std::vector<Chunk> chunks(ceil_div(count, size));
    if (size > 1 && chunks.size() % ranks != 0 && chunks.size() / ranks < kFewestUnevenChunks) continue;
    for (int tile = 0; tile < count; ++tile) {
      Chunk& chunk = chunks[tile / size];
      chunk = {{tile / size * size, tile + 1},
               masks::runs_holding(chunk.reach, runs[tile]),
               chunk.work + tiles[tile] + kQueryCost * distinct_masks};
    }

    // Fetching a document's keys may pay only for several chunks at once, which a start that ignores it
    // finds.
    for (const bool starts_blind : {false, true}) {
      Deal deal(chunks, count, ranks);
      if (starts_blind) deal.improve(0);
      deal.improve(distinct_masks);
      const auto time = static_cast<double>(deal.time());
      // Later deals move more or smaller pieces, so they have to gain something.
      if (best.owners.empty() || time * (1 + kTolerance) < best_time) {
        best = {size * kMaskBlock, deal.owners()};
        best_time = time;
      }
      if (deal.is_even()) return best;
    }
  }
  return best;
}

}  // namespace tilesieve::parallel
