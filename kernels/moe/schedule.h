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
  const uint32_t tiles = ceil_div<uint32_t>(expert_rows, width);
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
  int first_block;  // the blocks that share the item, in the order of their steps
  int blocks;
};

struct Product {
  TileList list;
  Divisor panels;
  Divisor steps;
  Divisor blocks;
  bool split_steps;  // stream-K: blocks get equal numbers of steps, rather than whole items in turn
  int join_steps;
};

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

// One block's works. Neighbouring items differ in their tokens and share their weights.
template <int kWidth>
class Share {
 public:
  TS_PORTABLE Share(const Product& product, int block) : product_(product) {
    const int items = fresh(*product.list.count) * product.panels;
    if (product.split_steps) {
      quota_ = step_quota(items * product.steps);
      begin_ = block * quota_;
      end_ = lesser(begin_ + quota_, items * product.steps);
      item_ = begin_ / product.steps;
      end_item_ = end_ > begin_ ? (end_ - 1) / product.steps + 1 : 0;
    } else {
      item_ = block;
      end_item_ = items;
    }
    look_up();
  }

  // After the last, a work of no steps.
  TS_PORTABLE Work next() {
    if (item_ >= end_item_) return {};
    const Work work = current();
    item_ += product_.split_steps ? 1 : static_cast<int>(product_.blocks);
    look_up();  // now, so that the entry has arrived when it is needed
    return work;
  }

 private:
  TS_PORTABLE void look_up() {
    if (item_ < end_item_) entry_ = fresh(product_.list.tiles[item_ / product_.panels]);
  }

  TS_PORTABLE Work current() const {
    const uint32_t tiles = ceil_div<uint32_t>(entry_.rows, kWidth);
    const uint32_t place = item_ - entry_.first_tile * product_.panels;
    const TokenTile tile = token_tile(entry_.rows, kWidth, place % tiles);
    Work work = {.expert = entry_.expert,
                 .panel = static_cast<int>(place / tiles),
                 .first_row = entry_.first_row + tile.first,
                 .tile = tile,
                 .first_step = 0,
                 .steps = product_.steps,
                 .first_block = 0,
                 .blocks = 1};
    if (product_.split_steps) {
      const int origin = item_ * product_.steps;
      work.first_step = greater(begin_ - origin, 0);
      work.steps = lesser<int>(end_ - origin, product_.steps) - work.first_step;
      work.first_block = uint32_t(origin) / quota_;
      work.blocks = ceil_div<uint32_t>(origin + product_.steps, quota_) - work.first_block;
    }
    return work;
  }

  // Joining partial sums takes as long as a few steps, and memory can be kept busy with some blocks idle. So
  // items stay whole where that makes a share only a little longer.
  TS_PORTABLE int step_quota(int all_steps) const {
    constexpr int kFewestSteps = 4;
    const int even = greater((all_steps + product_.blocks - 1) / product_.blocks, kFewestSteps);
    const int whole = (even + product_.steps - 1) / product_.steps * product_.steps;
    return whole - even <= product_.join_steps + even / 8 ? whole : even;
  }

  const Product& product_;
  int item_;
  int end_item_;
  ExpertRows entry_ = {};
  int quota_ = 0;  // these three count steps, over all items
  int begin_ = 0;
  int end_ = 0;
};

}  // namespace tilesieve::moe
