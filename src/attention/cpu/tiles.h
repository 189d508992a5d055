// Moves tokens between the tensors and a worker's scratch, and reads the mask strip by strip.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "attention/cpu/arena.h"
#include "attention/cpu/kernels.h"
#include "attention/problem.h"
#include "runtime/parallel.h"

namespace tilesieve::attention::cpu {

// One head of one batch entry.
struct Head {
  int batch;
  int index;
};

template <class T>
T& at(const RowOperand& operand, Head head, int token) {
  return static_cast<T*>(operand.data)[head.batch * operand.batch_stride + head.index * operand.head_stride +
                                       token * operand.token_stride];
}

template <class T>
struct Context {
  const Problem& problem;
  const Kernels<T>& kernels;

  int group_size() const { return problem.heads / problem.kv_heads; }
  Head kv_head(Head head) const { return {head.batch, head.index / group_size()}; }
  T scale() const { return static_cast<T>(problem.scale); }
  T sink(int head) const { return static_cast<const T*>(problem.sink)[head * problem.sink_stride]; }

  // Fills a row of `target`; with zeros if the token is -1.
  void load(const Operand& operand, Head head, int token, int channels, T factor, Matrix<T> target) const {
    if (token >= 0) {
      kernels.widen(problem.element, address(operand, head, token), operand.channel_stride, channels, factor,
                    target[0]);
    }
    std::fill(target[0] + (token >= 0 ? channels : 0), target[1], T{0});
  }

  void store(const T* source, T factor, const Operand& operand, Head head, int token, int channels) const {
    kernels.narrow(problem.element, source, channels, factor, address(operand, head, token));
  }

 private:
  void* address(const Operand& operand, Head head, int token) const {
    const bool half = problem.element == ElementType::kFloat16 || problem.element == ElementType::kBFloat16;
    const std::int64_t element_bytes = half ? 2 : sizeof(T);
    return static_cast<std::byte*>(operand.data) +
           element_bytes * (head.batch * operand.batch_stride + token * operand.token_stride +
                            head.index * operand.head_stride);
  }
};

template <class T>
void transpose(Matrix<T> source, int rows, int columns, Matrix<T> target) {
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) target[column][row] = source[row][column];
  }
}

// The scratch of each strip of a query tile.
template <class Strip, AttentionMask M>
using Strips = std::array<Strip, (M::kQueryTile + kStrip - 1) / kStrip>;

template <class Strip, AttentionMask M>
Strips<Strip, M> make_strips(Arena& arena, const Problem& problem) {
  return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return Strips<Strip, M>{Strip(arena, problem, kIndex * kStrip)...};
  }(std::make_integer_sequence<int, std::tuple_size_v<Strips<Strip, M>>>());
}

// Which queries a strip of a query tile holds.
struct StripQueries {
  int first_slot;
  int tile = 0;
  std::array<int, kStrip> tokens{};  // -1 in a padding slot
  std::uint32_t padding = 0;         // a bit for each padding slot

  template <AttentionMask M>
  void select(const M& mask, int query_tile) {
    tile = query_tile;
    padding = 0;
    for (int lane = 0; lane < kStrip; ++lane) {
      const int slot = first_slot + lane;
      tokens[lane] = slot < M::kQueryTile ? mask.queries().token(tile, slot) : -1;
      if (tokens[lane] < 0) padding |= 1U << lane;
    }
  }

  bool empty() const { return padding == ~0U; }

  // Gathers the queries' rows of an operand, both as [query][channel] and as [channel][query].
  template <class T>
  void load(const Context<T>& context, const Operand& operand, Head head, int channels, T factor,
            Matrix<T> rows, Matrix<T> transposed) const {
    for (int lane = 0; lane < kStrip; ++lane) {
      context.load(operand, head, tokens[lane], channels, factor, rows.from(lane));
    }
    transpose(rows, kStrip, channels, transposed);
  }
};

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

  // Unseen keys become zeros, since a weight of 0 would not cancel a NaN.
  void load(const Context<T>& context, const M& mask, Head head, int key_tile) {
    const Problem& problem = context.problem;
    const Head kv_head = context.kv_head(head);
    tile_ = key_tile;
    for (int slot = 0; slot < M::kKeyTile; ++slot) {
      const int token = mask.unseen(mask.key(tile_, slot)) ? -1 : mask.keys().token(tile_, slot);
      context.load(problem.k, kv_head, token, problem.head_size, 1, k_.from(slot));
      context.load(problem.v, kv_head, token, problem.value_size, 1, v_.from(slot));
    }
  }

  // `q` is [channel][query], and scaled. Keys at either end of the tile that the strip cannot see are left
  // out.
  Visible score(const Context<T>& context, const M& mask, Cover cover, const StripQueries& queries,
                Matrix<T> q) {
    const bool partial = cover == Cover::kPartial;
    const Range slots = partial ? read_mask(mask, queries) : Range{0, M::kKeyTile};
    const Scores<T> scores = {.values = scores_.data,
                              .keys = slots.end - slots.begin,
                              .hidden = partial ? hidden_.data() + slots.begin : nullptr,
                              .softcap = static_cast<T>(context.problem.softcap)};
    context.kernels.multiply({.a = k_.from(slots.begin),
                              .b = q,
                              .c = scores_,
                              .rows = scores.keys,
                              .columns = kStrip,
                              .depth = context.problem.head_size});
    return {slots.begin, k_.from(slots.begin), v_.from(slots.begin), scores};
  }

 private:
  Range read_mask(const M& mask, const StripQueries& queries) {
    for (int slot = 0; slot < M::kKeyTile; ++slot) {
      hidden_[slot] =
          mask.hidden_queries(mask.key(tile_, slot), queries.tile, queries.first_slot) | queries.padding;
    }
    Range slots = {0, M::kKeyTile};
    while (!slots.empty() && hidden_[slots.begin] == ~0U) ++slots.begin;
    while (!slots.empty() && hidden_[slots.end - 1] == ~0U) --slots.end;
    return slots;
  }

  Matrix<T> k_;
  Matrix<T> v_;
  Matrix<T> scores_;
  int tile_ = 0;
  std::array<std::uint32_t, M::kKeyTile> hidden_{};
};

// Calls visit(tile) for the tiles of a mask's list.
template <class List, class Visit>
void for_each_tile(const List& tiles, Visit visit) {
  for (int index = 0; index < tiles.size(); ++index) visit(tiles[index]);
}

// Calls work(head, rank, worker) in parallel for `ranks` pieces of each head. A head's pieces are handed out
// together, so that the workers share its operands in the cache.
template <class Work>
void for_each_item(int batch, int heads, int ranks, Work work) {
  runtime::parallel_for(std::int64_t{batch} * heads * ranks, [&](std::int64_t index, int worker) {
    const std::int64_t head = index / ranks;
    work(Head{static_cast<int>(head / heads), static_cast<int>(head % heads)},
         static_cast<int>(index % ranks), worker);
  });
}

}  // namespace tilesieve::attention::cpu
