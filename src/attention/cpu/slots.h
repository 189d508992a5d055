// Reads the mask: which tokens a tile's slots hold, and which of their pairs are visible.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "attention/cpu/box_slots.h"
#include "attention/cpu/kernels.h"

namespace tilesieve::attention::cpu {

// Calls visit(tile) for the tiles of a mask's list.
template <class List, class Visit>
void for_each_tile(const List& tiles, Visit visit) {
  for (int index = 0; index < tiles.size(); ++index) visit(tiles[index]);
}

// Each slot's token, or -1 for padding.
template <int kSlots>
std::array<int, kSlots> tokens_of(const LinearTiling<kSlots>& tiling, int tile) {
  std::array<int, kSlots> tokens{};
  for (int slot = 0; slot < kSlots; ++slot) tokens[slot] = tiling.token(tile, slot);
  return tokens;
}

// Extra keys lie in tensors of their own, so here they count from 0.
template <int kSlots>
std::array<int, kSlots> tokens_of(const BoxTiling<kGridAxes, kSlots>& tiling, int tile) {
  return tiling.is_extra(tile) ? tokens_of(LinearTiling<kSlots>{tiling.extra}, tile - tiling.boxes.count)
                               : BoxSlots(tiling, tile).tokens();
}

template <AttentionMask M>
bool holds_extra_keys(const M& mask, int key_tile) {
  if constexpr (BoxMask<M>) return mask.keys().is_extra(key_tile);
  return false;
}

// Which queries a strip of a query tile holds.
struct StripQueries {
  int first_slot;
  int tile = 0;
  std::array<int, kStrip> tokens{};  // -1 in a padding slot
  std::uint32_t padding = 0;         // a bit for each padding slot

  // The tile is a whole number of strips.
  void select(int query_tile, std::span<const int> tile_tokens) {
    tile = query_tile;
    padding = 0;
    for (int lane = 0; lane < kStrip; ++lane) {
      tokens[lane] = tile_tokens[first_slot + lane];
      if (tokens[lane] < 0) padding |= 1U << lane;
    }
  }

  bool empty() const { return padding == ~0U; }
};

// Which keys a key tile holds, and which queries of one strip see them.
template <AttentionMask M>
class KeySlots {
 public:
  void select(const M& mask, int key_tile) {
    tile_ = key_tile;
    tokens_ = tokens_of(mask.keys(), key_tile);
    if constexpr (BoxMask<M>) {
      if (!mask.may_lack_keys(key_tile)) return;
    }
    for (int slot = 0; slot < M::kKeyTile; ++slot) {
      if (mask.unseen(mask.key(key_tile, slot))) tokens_[slot] = -1;
    }
  }

  int tile() const { return tile_; }
  // -1 for an unseen key too, which must be loaded as zeros: a weight of 0 would not cancel a NaN.
  std::span<const int> tokens(Range slots) const {
    return {tokens_.begin() + slots.begin, tokens_.begin() + slots.end};
  }

  // Turns to a strip.
  void face(const M& mask, Cover cover, const StripQueries& queries) {
    seen_ = {0, M::kKeyTile};
    if (cover == Cover::kFull) return hidden_.fill(queries.padding);
    read_hidden(mask, queries);
    for (int slot = 0; slot < M::kKeyTile; ++slot) hidden_[slot] |= tokens_[slot] < 0 ? ~0U : queries.padding;
    while (!seen_.empty() && hidden_[seen_.begin] == ~0U) ++seen_.begin;
    while (!seen_.empty() && hidden_[seen_.end - 1] == ~0U) --seen_.end;
  }

  // The slots, less those at either end that the strip cannot see.
  Range seen() const { return seen_; }
  int seen_count() const { return seen_.end - seen_.begin; }
  const std::uint32_t* hidden() const { return hidden_.data() + seen_.begin; }

  // Calls use(row, lane, the key's code) for each visible pair. Rows count from the first slot seen.
  template <class Use>
  void for_each_pair(const std::array<int, M::kKeyTile>& codes, Use use) const {
    const Range seen = seen_;
    for (int slot = seen.begin; slot < seen.end; ++slot) {
      for (std::uint32_t lanes = ~hidden_[slot]; lanes != 0; lanes &= lanes - 1) {
        use(slot - seen.begin, std::countr_zero(lanes), codes[slot]);
      }
    }
  }

 private:
  void read_hidden(const M& mask, const StripQueries& queries) {
    if constexpr (BoxMask<M>) {
      if (mask.keys().is_extra(tile_)) return hidden_.fill(0);
      hidden_ =
          BoxSlots(mask.keys(), tile_).hidden_queries(mask.queries().boxes, queries.tile, queries.first_slot);
    } else {
      for (int slot = 0; slot < M::kKeyTile; ++slot) {
        hidden_[slot] = mask.hidden_queries(mask.key(tile_, slot), queries.tile, queries.first_slot);
      }
    }
  }

  int tile_ = 0;
  std::array<int, M::kKeyTile> tokens_{};
  std::array<std::uint32_t, M::kKeyTile> hidden_{};
  Range seen_{};
};

}  // namespace tilesieve::attention::cpu
