// What the forward and backward passes share: a query tile's strips, and their scores against a key tile.
#pragma once

#include <array>
#include <utility>

#include "attention/cpu/arena.h"
#include "attention/cpu/bias.h"

namespace tilesieve::attention::cpu {

template <class T>
struct Context : TokenMover<T> {
  const Problem& problem;

  Context(const Problem& problem, const Kernels<T>& kernels)
      : TokenMover<T>{problem.element, kernels}, problem(problem) {}

  int group_size() const { return problem.heads / problem.kv_heads; }
  Head kv_head(Head head) const { return {head.batch, head.index / group_size()}; }
  T scale() const { return static_cast<T>(problem.scale); }
  T sink(int head) const { return static_cast<const T*>(problem.sink)[head * problem.sink_stride]; }
  std::int64_t bias_entries() const { return problem.neighborhood.offsets(); }

  // Extra keys are numbered after the others, and lie in tensors of their own.
  bool is_extra(int key) const { return key >= problem.key_length; }
  int token_of(int key) const { return is_extra(key) ? key - problem.key_length : key; }
};

// The scratch of each strip of a query tile.
template <class Strip, AttentionMask M>
using Strips = std::array<Strip, (M::kQueryTile + kStrip - 1) / kStrip>;

template <class Strip, AttentionMask M>
Strips<Strip, M> make_strips(Arena& arena, const Problem& problem) {
  return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return Strips<Strip, M>{Strip(arena, problem, kIndex * kStrip)...};
  }(std::make_integer_sequence<int, std::tuple_size_v<Strips<Strip, M>>>());
}

// The K and V of one key tile, and the scores of one strip against them.
template <class T, AttentionMask M>
class KeyTile {
 public:
  // The part of the tile that one strip sees.
  struct Visible {
    int first_slot;
    Matrix<T> k;
    Matrix<T> v;
    Scores<T> scores;
  };

  KeyTile(Arena& arena, const Problem& problem)
      : k_(arena.tokens<T>(M::kKeyTile, problem.head_size)),
        v_(arena.tokens<T>(M::kKeyTile, problem.value_size)),
        scores_(arena.strip<T>(M::kKeyTile)) {}

  const KeySlots<M>& slots() const { return slots_; }

  void load(const Context<T>& context, const M& mask, Head head, int key_tile) {
    const Problem& problem = context.problem;
    const Head kv_head = context.kv_head(head);
    slots_.select(mask, key_tile);
    if (problem.bias != nullptr)
      bias_ = static_cast<const T*>(problem.bias) + head.index * context.bias_entries();
    for (int slot = 0; slot < M::kKeyTile; ++slot) {
      const bool extra = context.is_extra(slots_.token(slot));
      const int token = context.token_of(slots_.token(slot));
      context.load(extra ? problem.extra_k : problem.k, kv_head, token, problem.head_size, 1, k_.from(slot));
      context.load(extra ? problem.extra_v : problem.v, kv_head, token, problem.value_size, 1, v_.from(slot));
    }
  }

  // `q` is [channel][query], and scaled.
  Visible score(const Context<T>& context, const M& mask, Cover cover, const StripQueries& queries,
                Matrix<T> q) {
    slots_.face(mask, cover, queries);
    const int first = slots_.first_seen();
    const Scores<T> scores = {.values = scores_.data,
                              .keys = slots_.seen_count(),
                              .hidden = cover == Cover::kPartial ? slots_.hidden() : nullptr,
                              .softcap = static_cast<T>(context.problem.softcap)};
    context.kernels.multiply({.a = k_.from(first),
                              .b = q,
                              .c = scores_,
                              .rows = scores.keys,
                              .columns = kStrip,
                              .depth = context.problem.head_size});
    if (bias_ != nullptr) {
      for_each_biased_pair(mask, queries, slots_,
                           [&](int row, int lane, int entry) { scores_[row][lane] += bias_[entry]; });
    }
    return {first, k_.from(first), v_.from(first), scores};
  }

 private:
  Matrix<T> k_;
  Matrix<T> v_;
  Matrix<T> scores_;
  const T* bias_ = nullptr;  // the head's
  KeySlots<M> slots_;
};

}  // namespace tilesieve::attention::cpu
