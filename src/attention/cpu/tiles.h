// What the forward and backward passes share: a query tile's strips, and their scores against a key tile.
#pragma once

#include <array>
#include <utility>

#include "attention/cpu/arena.h"
#include "attention/cpu/bias.h"
#include "attention/cpu/tokens.h"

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
};

// The scratch of each strip of a query tile.
template <class Strip, AttentionMask M>
using Strips = std::array<Strip, M::kQueryTile / kStrip>;

template <class Strip, AttentionMask M>
Strips<Strip, M> make_strips(Arena& arena, const Problem& problem) {
  static_assert(M::kQueryTile % kStrip == 0, "a query tile is a whole number of strips");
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

  void select(const Context<T>& context, const M& mask, Head head, int key_tile) {
    slots_.select(mask, key_tile);
    kv_head_ = context.kv_head(head);
    loaded_ = {};
    const auto* bias = static_cast<const T*>(context.problem.bias);
    if (bias != nullptr) bias_ = bias + head.index * context.bias_entries();
  }

  // `q` is [channel][query], and scaled.
  Visible score(const Context<T>& context, const M& mask, Cover cover, const StripQueries& queries,
                Matrix<T> q) {
    slots_.face(mask, cover, queries);
    if (slots_.seen().empty()) return {};
    load(context, holds_extra_keys(mask, slots_.tile()));
    const int first = slots_.seen().begin;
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
  // Keys are loaded when a strip first needs them, which for much of a border tile is never.
  void load(const Context<T>& context, bool extra) {
    const Problem& problem = context.problem;
    const Range seen = slots_.seen();
    if (loaded_.empty()) loaded_ = {seen.begin, seen.begin};
    for (const Range slots : {Range{seen.begin, loaded_.begin}, Range{loaded_.end, seen.end}}) {
      if (slots.empty()) continue;
      context.load(extra ? problem.extra_k : problem.k, kv_head_, slots_.tokens(slots), problem.head_size, 1,
                   k_.from(slots.begin));
      context.load(extra ? problem.extra_v : problem.v, kv_head_, slots_.tokens(slots), problem.value_size, 1,
                   v_.from(slots.begin));
    }
    loaded_ = {std::min(loaded_.begin, seen.begin), std::max(loaded_.end, seen.end)};
  }

  Matrix<T> k_;
  Matrix<T> v_;
  Matrix<T> scores_;
  const T* bias_ = nullptr;  // the head's
  KeySlots<M> slots_;
  Head kv_head_{};
  Range loaded_{};
};

}  // namespace tilesieve::attention::cpu
