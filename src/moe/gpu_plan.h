// Chooses the products' kernels and grids. The host never sees the counts, so it goes by what to expect.
#pragma once

#include "moe/variants.h"
#include "runtime/device.h"
#include "tilesieve/moe.h"

namespace tilesieve::moe::gpu {

struct Load {
  int experts;
  int most_rows;         // of all experts together
  int most_rows_each;    // unless a token names an expert twice
  double expected_rows;  // of one expert
};

class Tiling {
 public:
  Tiling(const runtime::Device& device, WeightOrder order, const Load& load, int fewest_panels);

  const TileShape& shape() const { return shape_; }
  const TokenPasses& token_passes() const { return shape_.native() ? kCodePasses : kValuePasses; }
  int most_tiles() const;
  int most_groups() const;
  int joining_blocks() const { return can_split_steps(shape_.width) ? blocks_ : 0; }

  Product product(const PackedMatrix& weights, const TileList& list) const;

 private:
  Load load_;
  TileShape shape_;
  int blocks_;
};

}  // namespace tilesieve::moe::gpu
