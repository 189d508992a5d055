// Chooses the products' kernels and grids. The host never sees the counts, so it goes by what to expect.
#pragma once

#include "moe/variants.h"
#include "runtime/device.h"

namespace tilesieve::moe::gpu {

struct Load {
  int experts;
  int most_rows;         // of all experts together
  int most_rows_each;    // unless a token names an expert twice
  double expected_rows;  // of one expert
};

class Tiling {
 public:
  Tiling(const runtime::Device& device, const Load& load, int fewest_panels);

  int width() const { return width_; }
  int most_tiles() const;
  int most_groups() const;
  int joining_blocks() const;

  ProductVariant variant(const PackedMatrix& weights) const;
  int blocks(const PackedMatrix& weights) const;
  Product product(const PackedMatrix& weights, const TileList& list) const;

 private:
  double expected_tiles() const;

  const runtime::Device& device_;
  Load load_;
  bool hopper_;
  int width_;
};

inline int tune(const char* name, int otherwise) {
  const char* value = getenv(name);
  return value != nullptr && *value ? atoi(value) : otherwise;
}

}  // namespace tilesieve::moe::gpu
