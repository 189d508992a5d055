// One thread's share of the backward pass: the gradients of a query tile, or of a key tile.
#pragma once

#include <numeric>

#include "attention/cpu/tiles.h"

namespace tilesieve::attention::cpu {

// What the backward pass reads and writes beside the problem's inputs.
struct BackwardOperands {
  const Results& results;
  const Gradients& gradients;
  RowOperand delta;  // d_out . out - d_lse
};

template <class T>
struct BackwardStrip {
  StripQueries queries;
  Matrix<T> q_rows;  // [query][channel]; scaled, like q
  Matrix<T> d_out_rows;
  Matrix<T> q;  // [channel][query], like the two below
  Matrix<T> d_out;
  Matrix<T> d_q;
  T* lse;
  T* delta;

  BackwardStrip(Arena& arena, const Problem& problem, int first_slot)
      : queries{first_slot},
        q_rows(arena.tokens<T>(kStrip, problem.head_size)),
        d_out_rows(arena.tokens<T>(kStrip, problem.value_size)),
        q(arena.strip<T>(problem.head_size)),
        d_out(arena.strip<T>(problem.value_size)),
        d_q(arena.strip<T>(problem.head_size)),
        lse(arena.take<T>(kStrip)),
        delta(arena.take<T>(kStrip)) {}
};

template <class T, AttentionMask M>
class BackwardWorker {
 public:
  // The worker sums dK and dV for `held_tiles` key tiles at once.
  BackwardWorker(const Context<T>& context, Arena& arena, int held_tiles)
      : context_(context),
        strips_(make_strips<Strip, M>(arena, context.problem)),
        keys_(arena, context.problem),
        d_scores_(arena.strip<T>(M::kKeyTile)),
        out_rows_(arena.tokens<T>(2, context.problem.value_size)),
        held_slots_(first_slot(held_tiles)),
        d_k_(arena.tokens<T>(held_slots_, context.problem.head_size)),
        d_v_(arena.tokens<T>(held_slots_, context.problem.value_size)) {}

  void find_deltas(const M& mask, Head head, int query_tile, const BackwardOperands& operands) {
    const int channels = context_.problem.value_size;
    const RowOperand& d_lse = operands.gradients.d_lse;
    for (const int token : tokens_of(mask.queries(), query_tile)) {
      if (token < 0) continue;
      context_.load(operands.results.out, head, {&token, 1}, channels, 1, out_rows_.from(0));
      context_.load(operands.gradients.d_out, head, {&token, 1}, channels, 1, out_rows_.from(1));
      const T dot = std::transform_reduce(out_rows_[0], out_rows_[0] + channels, out_rows_[1], T{0});
      at<T>(operands.delta, head, token) = d_lse.data == nullptr ? dot : dot - at<T>(d_lse, head, token);
    }
  }

  // Writes the tile's dQ. If `sum_keys`, the worker holds every key tile, and adds to their sums on the way.
  // So it does to `bias_sums`, unless that is null.
  void sweep_query_tile(const M& mask, Head head, int query_tile, bool sum_keys, double* bias_sums,
                        const BackwardOperands& operands) {
    const int head_size = context_.problem.head_size;
    load_queries(mask, head, query_tile, operands);
    for (const Strip& strip : strips_) std::fill(strip.d_q[0], strip.d_q[head_size], T{0});

    for_each_tile(mask.key_tiles(query_tile), [&](int key_tile) {
      const Cover cover = mask.cover(query_tile, key_tile);
      if (cover == Cover::kHidden) return;
      keys_.select(context_, mask, head, key_tile);
      for_each_visible_strip(mask, cover, [&](const Strip& strip, const Visible& keys) {
        add_to_queries(strip, keys);
        if (sum_keys) add_to_keys(strip, keys, key_tile);
        if (bias_sums == nullptr) return;
        for_each_biased_pair(mask, strip.queries, keys_.slots(),
                             [&](int row, int lane, int entry) { bias_sums[entry] += d_scores_[row][lane]; });
      });
    });

    for (const Strip& strip : strips_) {
      if (strip.queries.empty()) continue;
      context_.kernels.transpose(strip.d_q, head_size, kStrip, strip.q_rows);
      for (int lane = 0; lane < kStrip; ++lane) {
        const int token = strip.queries.tokens[lane];
        if (token < 0) continue;
        context_.store(strip.q_rows[lane], context_.scale(), operands.gradients.d_q, head, token, head_size);
      }
    }
  }

  // Adds one query head's part to the sums of the one key tile held.
  void sweep_key_tile(const M& mask, Head head, int key_tile, const BackwardOperands& operands) {
    keys_.select(context_, mask, head, key_tile);
    for_each_tile(mask.query_tiles(key_tile), [&](int query_tile) {
      const Cover cover = mask.cover(query_tile, key_tile);
      if (cover == Cover::kHidden) return;
      load_queries(mask, head, query_tile, operands);
      for_each_visible_strip(mask, cover,
                             [&](const Strip& strip, const Visible& keys) { add_to_keys(strip, keys, 0); });
    });
  }

  void clear_key_sums() {
    std::fill(d_k_[0], d_k_[held_slots_], T{0});
    std::fill(d_v_[0], d_v_[held_slots_], T{0});
  }

  void store_key_sums(const M& mask, Head kv_head, int key_tile, int held_tile, const Gradients& gradients) {
    const Problem& problem = context_.problem;
    const bool extra = holds_extra_keys(mask, key_tile);
    const auto tokens = tokens_of(mask.keys(), key_tile);
    for (int slot = 0; slot < M::kKeyTile; ++slot) {
      const int token = tokens[slot];
      if (token < 0) continue;
      const std::int64_t row = first_slot(held_tile) + slot;
      context_.store(d_k_[row], 1, extra ? gradients.d_extra_k : gradients.d_k, kv_head, token,
                     problem.head_size);
      context_.store(d_v_[row], 1, extra ? gradients.d_extra_v : gradients.d_v, kv_head, token,
                     problem.value_size);
    }
  }

 private:
  using Strip = BackwardStrip<T>;
  using Visible = typename KeyTile<T, M>::Visible;

  static std::int64_t first_slot(int held_tile) { return std::int64_t{held_tile} * M::kKeyTile; }

  // A padding slot has a zero d_out and a zero delta, so it adds nothing to any sum.
  void load_queries(const M& mask, Head head, int query_tile, const BackwardOperands& operands) {
    const Problem& problem = context_.problem;
    const auto tokens = tokens_of(mask.queries(), query_tile);
    for (Strip& strip : strips_) {
      StripQueries& queries = strip.queries;
      queries.select(query_tile, tokens);
      if (queries.empty()) continue;
      context_.load(problem.q, head, queries.tokens, problem.head_size, context_.scale(), strip.q_rows);
      context_.load(operands.gradients.d_out, head, queries.tokens, problem.value_size, T{1},
                    strip.d_out_rows);
      context_.kernels.transpose(strip.q_rows, kStrip, problem.head_size, strip.q);
      context_.kernels.transpose(strip.d_out_rows, kStrip, problem.value_size, strip.d_out);
      for (int lane = 0; lane < kStrip; ++lane) {
        const int token = queries.tokens[lane];
        strip.lse[lane] = token < 0 ? 0 : at<T>(operands.results.lse, head, token);
        strip.delta[lane] = token < 0 ? 0 : at<T>(operands.delta, head, token);
      }
    }
  }

  // Calls `use` with the strip's probabilities in keys.scores, and the scores' gradients in d_scores_.
  template <class Use>
  void for_each_visible_strip(const M& mask, Cover cover, Use use) {
    for (const Strip& strip : strips_) {
      if (strip.queries.empty()) continue;
      const Visible keys = keys_.score(context_, mask, cover, strip.queries, strip.q);
      if (keys.scores.keys == 0) continue;
      context_.kernels.multiply({.a = keys.v,
                                 .b = strip.d_out,
                                 .c = d_scores_,
                                 .rows = keys.scores.keys,
                                 .columns = kStrip,
                                 .depth = context_.problem.value_size});
      context_.kernels.differentiate(keys.scores, strip.lse, strip.delta, d_scores_.data);
      use(strip, keys);
    }
  }

  void add_to_queries(const Strip& strip, const Visible& keys) {
    context_.kernels.multiply({.a = keys.k,
                               .transpose_a = true,
                               .b = d_scores_,
                               .c = strip.d_q,
                               .rows = context_.problem.head_size,
                               .columns = kStrip,
                               .depth = keys.scores.keys,
                               .accumulate = true});
  }

  void add_to_keys(const Strip& strip, const Visible& keys, int held_tile) {
    const auto add = [&](Matrix<T> weights, Matrix<T> rows, int channels, Matrix<T> sums) {
      context_.kernels.multiply({.a = weights,
                                 .b = rows,
                                 .c = sums.from(first_slot(held_tile) + keys.first_slot),
                                 .rows = keys.scores.keys,
                                 .columns = channels,
                                 .depth = kStrip,
                                 .accumulate = true});
    };
    add(d_scores_, strip.q_rows, context_.problem.head_size, d_k_);
    add({keys.scores.values, kStrip}, strip.d_out_rows, context_.problem.value_size, d_v_);
  }

  Context<T> context_;
  Strips<Strip, M> strips_;
  KeyTile<T, M> keys_;
  Matrix<T> d_scores_;
  Matrix<T> out_rows_;  // one token of out, and of d_out
  std::int64_t held_slots_;
  Matrix<T> d_k_;
  Matrix<T> d_v_;
};

}  // namespace tilesieve::attention::cpu
