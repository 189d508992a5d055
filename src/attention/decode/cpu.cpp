#include "attention/decode/cpu.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "attention/cpu/tiles.h"

namespace tilesieve::attention::decode {
namespace {

using cpu::Arena;
using cpu::kStrip;
using cpu::Matrix;

constexpr int kTile = TileMask::kKeyTile;

// Takes one strand at a time. Its rows are a strip, so the heads of a pack read their keys once.
template <class T>
class Worker {
 public:
  Worker(const Call& call, Arena& arena)
      : call_(call),
        work_(call.work(kStrip)),
        context_(call.problem, cpu::supported_kernels<T>().front()),
        q_(arena.strip<T>(problem().head_size)),
        out_(arena.strip<T>(problem().value_size)),
        scores_(arena.strip<T>(kTile)),
        rows_(arena.tokens<T>(kStrip, std::max(problem().head_size, problem().value_size))),
        k_(arena.tokens<T>(kTile, problem().head_size)),
        v_(call.shares_kv() ? k_ : arena.tokens<T>(kTile, problem().value_size)),
        max_(arena.take<T>(kStrip)),
        sum_(arena.take<T>(kStrip)) {}

  int strands() const { return problem().batch * work_.packing.packs * work_.packing.strands; }

  void run(int strand_index, const Results& results) {
    strand_ = work_.packing.strand(strand_index);
    start();
    const Range keys = work_.keys(strand_);
    const Range tiles = tiles_over<kTile>(keys);
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      if (call_.is_masked() &&
          work_.mask_of(strand_).cover(work_.query_tile(strand_), tile) == Cover::kHidden)
        continue;
      attend({std::max(tile * kTile, keys.begin), std::min((tile + 1) * kTile, keys.end)});
    }
    finish(results);
  }

 private:
  const Problem& problem() const { return call_.problem; }
  int lanes() const { return std::min(work_.packing.rows - strand_.first_row, kStrip); }
  int query(int lane) const { return work_.packing.query(strand_.first_row + lane); }
  cpu::Head head(int lane) const {
    return {strand_.batch, work_.packing.head(strand_, strand_.first_row + lane)};
  }

  // The sink is every row's first logit. An absent one is -inf, whose weight decays to 0 at the first key.
  void start() {
    for (int lane = 0; lane < kStrip; ++lane) {
      const std::array token = {lane < lanes() ? query(lane) : -1};
      context_.load(problem().q, head(lane), token, problem().head_size, context_.scale(), rows_.from(lane));
      max_[lane] =
          problem().sink != nullptr ? context_.sink(head(lane).index) : -std::numeric_limits<T>::infinity();
    }
    context_.kernels.transpose(rows_, kStrip, problem().head_size, q_);
    std::fill(out_[0], out_[problem().value_size], T{0});
    std::fill_n(sum_, kStrip, T{1});
  }

  // A bit for each of the strand's queries that sees a used key.
  std::uint32_t queries_seeing(int key) const {
    const Range queries = work_.packing.queries(strand_);
    const std::uint32_t near = work_.sequence(strand_.batch).queries_seeing(key, queries).bits(queries.begin);
    if (!call_.is_masked()) return near;
    const TileMask mask = work_.mask_of(strand_);
    return near & ~mask.hidden_queries(mask.key(0, key), 0, queries.begin);
  }

  // A key that no lane sees gets no slot and is loaded as zeros: a weight of 0 would not cancel a NaN.
  void read_mask(Range keys) {
    const std::uint32_t all_queries = work_.packing.queries(strand_).bits(query(0));
    for (int key = keys.begin; key < keys.end; ++key) {
      const std::uint32_t seeing = queries_seeing(key);
      std::uint32_t hidden = 0;
      for (int lane = 0; seeing != all_queries && lane < lanes(); ++lane)
        hidden |= (~seeing >> (query(lane) - query(0)) & 1U) << lane;
      hidden_[key - keys.begin] = hidden;
      slots_[key - keys.begin] = seeing == 0 ? -1 : key % work_.cache.page_size;
    }
  }

  void load(Range keys) {
    const Cache& cache = work_.cache;
    for (int key = keys.begin; key < keys.end;) {
      const int count = std::min(cache.page_size - key % cache.page_size, keys.end - key);
      const int row = key - keys.begin;
      const cpu::Head page = {cache.page(strand_.batch, key), context_.kv_head(head(0)).index};
      const auto slots = std::span(slots_).subspan(row, count);
      context_.load(problem().k, page, slots, problem().head_size, 1, k_.from(row));
      if (v_.data != k_.data) context_.load(problem().v, page, slots, problem().value_size, 1, v_.from(row));
      key += count;
    }
  }

  void attend(Range keys) {
    read_mask(keys);
    load(keys);
    const int count = keys.end - keys.begin;
    const cpu::Kernels<T>& kernels = context_.kernels;
    kernels.multiply(
        {.a = k_, .b = q_, .c = scores_, .rows = count, .columns = kStrip, .depth = problem().head_size});
    kernels.softmax({.values = scores_.data,
                     .keys = count,
                     .hidden = hidden_.data(),
                     .softcap = static_cast<T>(problem().softcap)},
                    max_, sum_, out_.data, problem().value_size);
    kernels.multiply({.a = v_,
                      .transpose_a = true,
                      .b = scores_,
                      .c = out_,
                      .rows = problem().value_size,
                      .columns = kStrip,
                      .depth = count,
                      .accumulate = true});
  }

  void finish(const Results& results) {
    context_.kernels.transpose(out_, problem().value_size, kStrip, rows_);
    for (int lane = 0; lane < lanes(); ++lane) {
      const T sum = sum_[lane];
      context_.store(rows_[lane], sum == 0 ? 0 : 1 / sum, results.out, head(lane), query(lane),
                     problem().value_size);
      cpu::at<T>(results.lse, head(lane), query(lane)) = max_[lane] + std::log(sum);
    }
  }

  const Call& call_;
  Work work_;
  cpu::Context<T> context_;
  Matrix<T> q_;    // [channel][lane], scaled
  Matrix<T> out_;  // [channel][lane], not yet divided by the sum
  Matrix<T> scores_;
  Matrix<T> rows_;  // the strip's, on their way in or out
  Matrix<T> k_;
  Matrix<T> v_;
  T* max_;
  T* sum_;
  Strand strand_{};
  std::array<std::uint32_t, kTile> hidden_{};  // for each key, the lanes that cannot see it
  std::array<int, kTile> slots_{};             // in its page
};

// Calls `use` with a Worker for each thread, in the call's arithmetic type.
template <class Use>
void with_workers(const Call& call, Arena& arena, Use use) {
  const auto in = [&]<class T>(T) {
    std::vector<Worker<T>> workers;
    workers.reserve(runtime::worker_count());
    for (int worker = 0; worker < runtime::worker_count(); ++worker) workers.emplace_back(call, arena);
    use(workers);
  };
  call.problem.element == ElementType::kFloat64 ? in(double{}) : in(float{});
}

}  // namespace

std::size_t cpu_workspace(const Call& call) {
  Arena arena;
  with_workers(call, arena, [](const auto&) {});
  return arena.bytes();
}

void run_on_cpu(const Call& call, const Results& results, Workspace workspace) {
  Arena arena(workspace);
  with_workers(call, arena, [&](auto& workers) {
    runtime::parallel_for(workers.front().strands(), [&](std::int64_t strand, int worker) {
      workers[worker].run(static_cast<int>(strand), results);
    });
  });
}

}  // namespace tilesieve::attention::decode
