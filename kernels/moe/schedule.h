// Which block multiplies what. Only the device knows how many tokens each expert has, so each block works out
// its own share, from a list that the routing kernel leaves.
#pragma once

#include <cuda/std/bit>

#include "common/divisor.h"
#include "moe/token_layout.h"

namespace tilesieve::moe {

struct alignas(16) ExpertRows {
  int expert;
  int first_row;  // in the TokenOperand
  int rows;
  int first_tile;  // in the TileList
};

// An entry for each tile of at most `width` tokens. All tiles of an expert have the same entry.
struct TileList {
  int* count;
  ExpertRows* tiles;
  int width;
};

// Tiles are as wide as their tokens need, in multiples of this.
TS_PORTABLE constexpr int width_grain(int width) { return width <= 64 ? kGroupRows : 2 * kGroupRows; }

struct TokenTile {
  int first;  // among the expert's rows
  int rows;
};

// An expert's tiles are of nearly equal width, so that none is left with a few tokens for all its weights.
TS_PORTABLE constexpr TokenTile token_tile(uint32_t expert_rows, int width, uint32_t index) {
  const uint32_t grain = width_grain(width);
  const auto tiles = ceil_div<uint32_t>(expert_rows, width);
  const uint32_t grains = ceil_div(expert_rows, grain);
  const uint32_t longer = grains % tiles;
  const uint32_t first = (grains / tiles * index + lesser(index, longer)) * grain;
  const uint32_t rows = lesser((grains / tiles + (index < longer ? 1 : 0)) * grain, expert_rows - first);
  return {static_cast<int>(first), static_cast<int>(rows)};
}

// Some steps of an item, which is one panel of weights times one tile of tokens.
struct alignas(16) Work {
  int expert;
  int panel;
  int first_row;  // in the TokenOperand
  TokenTile tile;
  int first_step;
  int steps;
  int part;  // neighbouring blocks have the item's parts, in order
  int parts;
};

struct Product {
  TileList list;
  Divisor panels;
  int steps;
  Divisor blocks;
  int most_parts;  // of an item
};

// Wider tiles have work enough for every block, and no registers to spare for joining sums.
TS_PORTABLE constexpr bool can_split_steps(int width) { return width <= 96; }

// What a word holds now, even if an earlier kernel has left an older copy in L1.
template <class T>
TS_PORTABLE T fresh(const T& word) {
#ifdef __CUDA_ARCH__
  using Bits = cuda::std::conditional_t<sizeof(T) == sizeof(int), int, int4>;
  return cuda::std::bit_cast<T>(__ldcg(reinterpret_cast<const Bits*>(&word)));
#else
  return word;
#endif
}

// One block's works. Blocks take whole items in turn, so that neighbours share weights in L2. The items that
// would leave most blocks idle in a last round are split instead: along their steps if they can be, else
// along their tokens. Those go first, so that joining their sums overlaps the fetching of other weights.
template <int kWidth>
class Share {
 public:
  TS_PORTABLE Share(const Product& product, int block)
      : product_(product),
        block_(block),
        item_(block),
        whole_items_(fresh(*product.list.count) * product.panels) {
    const int left_over = whole_items_ % product.blocks;
    const int parts =
        left_over == 0 ? 1 : lesser<int>(quotient(product.blocks, left_over), product.most_parts);
    if (parts > 1) whole_items_ -= left_over;
    if (parts > 1 && block < left_over * parts) {
      item_ = whole_items_ + quotient(block, parts);
      parts_ = parts;
    }
    look_up();
  }

  // After the last, a work of no steps.
  TS_PORTABLE Work next() {
    while (has_work()) {
      Work work = whole_item();
      if (parts_ > 1) narrow_to_own_part(work);
      item_ = parts_ > 1 ? block_ : item_ + product_.blocks;
      parts_ = 1;
      look_up();  // now, so that the entry has arrived when it is needed
      if (can_split_steps(kWidth) || work.tile.rows > 0) return work;
    }
    return {};
  }

 private:
  // Shorter than a signed division.
  TS_PORTABLE static int quotient(uint32_t dividend, uint32_t divisor) {
    return static_cast<int>(dividend / divisor);
  }

  TS_PORTABLE bool has_work() const { return parts_ > 1 || item_ < whole_items_; }

  TS_PORTABLE void look_up() {
    if (has_work()) entry_ = fresh(product_.list.tiles[item_ / product_.panels]);
  }

  TS_PORTABLE Work whole_item() const {
    int panel = item_ - entry_.first_tile * product_.panels;
    TokenTile tile = {0, entry_.rows};
    if (entry_.rows > kWidth) {
      // An expert's first tiles are its widest. Turning them keeps a block from always getting those.
      const auto tiles = ceil_div<uint32_t>(entry_.rows, kWidth);
      tile = token_tile(entry_.rows, kWidth, (panel + entry_.expert) % tiles);
      panel = quotient(panel, tiles);
    }
    return {entry_.expert, panel, entry_.first_row + tile.first, tile, 0, product_.steps, 0, 1};
  }

  TS_PORTABLE void narrow_to_own_part(Work& work) const {
    const int part = block_ - (item_ - whole_items_) * parts_;
    if constexpr (can_split_steps(kWidth)) {
      work.first_step = quotient(work.steps * part, parts_);
      work.steps = quotient(work.steps * (part + 1), parts_) - work.first_step;
      work.part = part;
      work.parts = parts_;
    } else {
      constexpr int kGrain = width_grain(kWidth);
      const int rows = quotient(ceil_div(work.tile.rows, kGrain) + parts_ - 1, parts_) * kGrain;
      work.first_row += part * rows;
      work.tile = {work.tile.first + part * rows, lesser(rows, work.tile.rows - part * rows)};
    }
  }

  const Product& product_;
  int block_;
  int item_;
  int whole_items_;
  int parts_ = 1;
  ExpertRows entry_ = {};
};

}  // namespace tilesieve::moe
