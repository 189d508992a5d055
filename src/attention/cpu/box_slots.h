// Answers for all the slots of a box at once. An answer combines one term for each axis, so the mask's
// arithmetic runs once for each position on an axis. Slot by slot it outweighs a small window's products.
#pragma once

#include <array>
#include <concepts>
#include <functional>

#include "masks/neighborhood.h"

namespace tilesieve::attention::cpu {

template <class M>
concept BoxMask = std::same_as<M, NeighborhoodMask<M::kQueryTile, M::kKeyTile>>;

// The numbers that a step along each axis adds to a code.
using Pitches = std::array<int, kGridAxes>;

template <int kSlots>
class BoxSlots {
 public:
  template <class Value>
  using Values = std::array<Value, kSlots>;

  BoxSlots(const BoxTiling<kGridAxes, kSlots>& tiling, int tile)
      : tiling_(tiling), subgrid_(tiling.subgrid(tile)), origin_(tiling.position(tile, 0)) {}

  // -1 in a padding slot.
  Values<int> tokens() const {
    constexpr int kOutside = -kMaxGridTokens;
    const WindowAxis* axes = tiling_.grid.axes;
    const Pitches pitches = {1, axes[0].length, axes[0].length * axes[1].length};
    Values<int> tokens = combined<int>(std::plus{}, [&](int a, int at) {
      return at < subgrid_.length(a) ? (at * axes[a].dilation + subgrid_.group(a)) * pitches[a] : kOutside;
    });
    for (int& token : tokens) token = greater(token, -1);
    return tokens;
  }

  Values<int> codes(const Pitches& pitches) const {
    return combined<int>(std::plus{}, [&](int a, int at) { return at * pitches[a]; });
  }

  // For a box of queries: the code of each one's first key.
  Values<int> window_codes(const Pitches& pitches) const {
    return combined<int>(std::plus{}, [&](int a, int at) {
      return tiling_.grid.axes[a].keys_of(at, subgrid_.length(a)).begin * pitches[a];
    });
  }

  // For a box of keys: as NeighborhoodMask::hidden_queries, if every slot has a key.
  Values<uint32_t> hidden_queries(const Boxes& queries, int query_tile, int first_slot) const {
    const Point<kGridAxes> query_origin = queries.origin<kGridAxes>(query_tile);
    return combined<uint32_t>(std::bit_or{}, [&](int a, int at) {
      Region<kGridAxes> seen_by = {{{0, kMaxTokens}, {0, kMaxTokens}, {0, kMaxTokens}}};
      seen_by.along[a] = tiling_.grid.axes[a].queries_of(at, subgrid_.length(a));
      return ~queries.slots_in(seen_by, query_origin, first_slot);
    });
  }

 private:
  // Flattened and unrolled, a term keeps only the work of its own axis in the loop.
  template <class Value, class Combine, class Term>
  [[gnu::flatten]] Values<Value> combined(Combine combine, Term term) const {
    Values<Value> values;
    values[0] = 0;
    int filled = 1;
#pragma GCC unroll 3
    for (int a = 0; a < kGridAxes; ++a) {
      const int extent = tiling_.boxes.axes[a].extent;
      for (int step = extent - 1; step >= 0; --step) {
        const Value value = term(a, origin_.at[a] + step);
        for (int slot = 0; slot < filled; ++slot) values[step * filled + slot] = combine(values[slot], value);
      }
      filled *= extent;
    }
    return values;
  }

  BoxTiling<kGridAxes, kSlots> tiling_;
  Subgrid<kGridAxes> subgrid_;
  Point<kGridAxes> origin_;
};

}  // namespace tilesieve::attention::cpu
