// The forward pass on the CPU, for any mask type. A worker takes one query tile at a time.
#pragma once

#include <cmath>
#include <limits>
#include <vector>

#include "attention/cpu/block_maxima.h"
#include "attention/cpu/tiles.h"
#include "runtime/parallel.h"

namespace tilesieve::attention::cpu {

// The running softmax of one strip.
template <class T>
struct ForwardStrip {
  StripQueries queries;
  Matrix<T> q;    // [channel][query], scaled
  Matrix<T> out;  // [channel][query], not yet divided by `sum`
  T* max;
  T* sum;

  ForwardStrip(Arena& arena, const Problem& problem, int first_slot)
      : queries{first_slot},
        q(arena.strip<T>(problem.head_size)),
        out(arena.strip<T>(problem.value_size)),
        max(arena.take<T>(kStrip)),
        sum(arena.take<T>(kStrip)) {}
};

template <class T, AttentionMask M>
class ForwardWorker {
 public:
  ForwardWorker(const Context<T>& context, Arena& arena)
      : context_(context),
        strips_(make_strips<Strip, M>(arena, context.problem)),
        keys_(arena, context.problem),
        rows_(arena.tokens<T>(kStrip, std::max(context.problem.head_size, context.problem.value_size))) {}

  void run(const M& mask, Head head, int query_tile, const Results& results) {
    const auto tokens = tokens_of(mask.queries(), query_tile);
    for (Strip& strip : strips_) {
      strip.queries.select(query_tile, tokens);
      if (!strip.queries.empty()) start(strip, head);
    }
    for_each_tile(mask.key_tiles(query_tile), [&](int key_tile) {
      const Cover cover = mask.cover(query_tile, key_tile);
      if (cover == Cover::kHidden) return;
      keys_.select(context_, mask, head, key_tile);
      for (const Strip& strip : strips_) {
        if (strip.queries.empty()) continue;
        const auto keys = keys_.score(context_, mask, cover, strip.queries, strip.q);
        if (results.maxima.data != nullptr) {
          raise_block_maxima(results.maxima, keys.scores, first_row(head), strip.queries,
                             key_tile * M::kKeyTile + keys.first_slot);
        }
        attend(strip, keys);
      }
    });
    for (const Strip& strip : strips_) {
      if (!strip.queries.empty()) finish(strip, head, results);
    }
  }

 private:
  using Strip = ForwardStrip<T>;

  std::int64_t first_row(Head head) const {
    return (std::int64_t{head.batch} * context_.problem.heads + head.index) * context_.problem.query_length;
  }

  // The sink is the first logit of every row. An absent one is -inf, whose weight decays to 0 at the first
  // key.
  void start(const Strip& strip, Head head) {
    const Problem& problem = context_.problem;
    context_.load(problem.q, head, strip.queries.tokens, problem.head_size, context_.scale(), rows_);
    context_.kernels.transpose(rows_, kStrip, problem.head_size, strip.q);
    std::fill(strip.out[0], strip.out[problem.value_size], T{0});
    std::fill_n(strip.max, kStrip,
                problem.sink != nullptr ? context_.sink(head.index) : -std::numeric_limits<T>::infinity());
    std::fill_n(strip.sum, kStrip, T{1});
  }

  void attend(const Strip& strip, const typename KeyTile<T, M>::Visible& keys) {
    if (keys.scores.keys == 0) return;
    const int value_size = context_.problem.value_size;
    context_.kernels.softmax(keys.scores, strip.max, strip.sum, strip.out.data, value_size);
    context_.kernels.multiply({.a = keys.v,
                               .transpose_a = true,
                               .b = {keys.scores.values, kStrip},
                               .c = strip.out,
                               .rows = value_size,
                               .columns = kStrip,
                               .depth = keys.scores.keys,
                               .accumulate = true});
  }

  void finish(const Strip& strip, Head head, const Results& results) {
    const int value_size = context_.problem.value_size;
    context_.kernels.transpose(strip.out, value_size, kStrip, rows_);
    for (int lane = 0; lane < kStrip; ++lane) {
      const int token = strip.queries.tokens[lane];
      if (token < 0) continue;
      const T sum = strip.sum[lane];
      context_.store(rows_[lane], sum == 0 ? 0 : 1 / sum, results.out, head, token, value_size);
      at<T>(results.lse, head, token) = strip.max[lane] + std::log(sum);
    }
  }

  Context<T> context_;
  Strips<Strip, M> strips_;
  KeyTile<T, M> keys_;
  Matrix<T> rows_;  // a strip's tokens on their way in or out
};

template <class T, AttentionMask M>
class Forward {
 public:
  Forward(const Context<T>& context, const typename M::Params& params) : context_(context), params_(params) {}

  std::size_t workspace_bytes() const {
    Arena arena;
    make_workers(arena);
    return arena.bytes();
  }

  void run(const Results& results, Workspace workspace) const {
    const Problem& problem = context_.problem;
    Arena arena(workspace);
    auto workers = make_workers(arena);
    const int tiles = M(params_, 0, 0).queries().count();
    for_each_item(problem.batch, problem.heads, tiles, [&](Head head, int rank, int worker) {
      const M mask(params_, head.batch, head.index);
      workers[worker].run(mask, head, mask.query_tile_at(rank), results);
    });
  }

 private:
  std::vector<ForwardWorker<T, M>> make_workers(Arena& arena) const {
    std::vector<ForwardWorker<T, M>> workers;
    workers.reserve(worker_count_);
    for (int worker = 0; worker < worker_count_; ++worker) workers.emplace_back(context_, arena);
    return workers;
  }

  Context<T> context_;
  typename M::Params params_;
  int worker_count_ = runtime::worker_count();
};

}  // namespace tilesieve::attention::cpu
