// Reads the mask: which tokens a tile's slots hold, and which of their pairs are visible.
#pragma once

#include <array>
#include <bit>

#include "attention/cpu/tokens.h"

namespace tilesieve::attention::cpu {

// Calls visit(tile) for the tiles of a mask's list.
template <class List, class Visit>
void for_each_tile(const List& tiles, Visit visit) {
  for (int index = 0; index < tiles.size(); ++index) visit(tiles[index]);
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

  // Gathers the queries' rows of an operand, as [query][channel].
  template <class T>
  void load(const TokenMover<T>& mover, const Operand& operand, Head head, int channels, T factor,
            Matrix<T> rows) const {
    for (int lane = 0; lane < kStrip; ++lane) {
      mover.load(operand, head, tokens[lane], channels, factor, rows.from(lane));
    }
  }
};

// Which keys a key tile holds, and which queries of one strip see them.
template <AttentionMask M>
class KeySlots {
 public:
  void select(const M& mask, int key_tile) {
    tile_ = key_tile;
    for (int slot = 0; slot < M::kKeyTile; ++slot) {
      keys_[slot] = mask.key(key_tile, slot);
      tokens_[slot] = mask.unseen(keys_[slot]) ? -1 : mask.keys().token(key_tile, slot);
    }
  }

  int tile() const { return tile_; }
  // -1 for an unseen key too, which must be loaded as zeros: a weight of 0 would not cancel a NaN.
  int token(int slot) const { return tokens_[slot]; }

  // Turns to a strip. The slots that matter leave out those at either end that it cannot see.
  void face(const M& mask, Cover cover, const StripQueries& queries) {
    seen_ = {0, M::kKeyTile};
    if (cover == Cover::kFull) return hidden_.fill(queries.padding);
    for (int slot = 0; slot < M::kKeyTile; ++slot) {
      hidden_[slot] = mask.hidden_queries(keys_[slot], queries.tile, queries.first_slot) | queries.padding;
    }
    while (!seen_.empty() && hidden_[seen_.begin] == ~0U) ++seen_.begin;
    while (!seen_.empty() && hidden_[seen_.end - 1] == ~0U) --seen_.end;
  }

  int first_seen() const { return seen_.begin; }
  int seen_count() const { return seen_.end - seen_.begin; }
  const std::uint32_t* hidden() const { return hidden_.data() + seen_.begin; }

  // Calls use(row, lane, key_code(slot)) for each visible pair. Rows count from the first slot seen.
  template <class KeyCode, class Use>
  void for_each_pair(KeyCode key_code, Use use) const {
    const Range seen = seen_;
    for (int slot = seen.begin; slot < seen.end; ++slot) {
      const int code = key_code(slot);
      for (std::uint32_t lanes = ~hidden_[slot]; lanes != 0; lanes &= lanes - 1) {
        use(slot - seen.begin, std::countr_zero(lanes), code);
      }
    }
  }

 private:
  int tile_ = 0;
  std::array<typename M::Key, M::kKeyTile> keys_{};
  std::array<int, M::kKeyTile> tokens_{};
  std::array<std::uint32_t, M::kKeyTile> hidden_{};
  Range seen_{};
};

}  // namespace tilesieve::attention::cpu
