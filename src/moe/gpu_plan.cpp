#include "moe/gpu_plan.h"

#include <algorithm>
#include <cmath>

#include "runtime/check.h"
#include "runtime/settings.h"

namespace tilesieve::moe::gpu {

Tiling::Tiling(const runtime::Device& device, const Load& load, int fewest_panels)
    : device_(device), load_(load), hopper_(device.compute_capability == 90 && !runtime::warp_level_forced()) {
  // An expert that overflows its tile has its weights dequantised twice, so leave room for chance.
  const double rows = load.expected_rows + 2 * std::sqrt(load.expected_rows);
  width_ = rows <= 128 ? 128 : 192;
  // Only narrow tiles can split their steps, and so fill the card with few items.
  if (!hopper_ || rows <= 64 || expected_tiles() * fewest_panels < device.sm_count / 2.0) width_ = 64;
  if (load.most_rows_each <= 16) width_ = 16;
  width_ = tune("TS_SHAPE", width_);
}

double Tiling::expected_tiles() const {
  return load_.experts * std::min(load_.expected_rows, std::ceil(load_.expected_rows / width_));
}

int Tiling::most_tiles() const { return std::min(load_.experts, load_.most_rows) + load_.most_rows / width_; }

// The last tile may be fetched one group wider than it is.
int Tiling::most_groups() const { return std::min(load_.experts, load_.most_rows) + load_.most_rows / kGroupRows + 1; }

int Tiling::joining_blocks() const { return width_ <= 64 ? 2 * device_.sm_count : 0; }

ProductVariant Tiling::variant(const PackedMatrix& weights) const {
  const char* shape = getenv("TS_SHAPE");
  return {.hopper = hopper_, .width = width_, .paired = width_ > 64 && weights.panels % 2 == 0, .tune = shape ? shape : ""};
}

int Tiling::blocks(const PackedMatrix& weights) const {
  const TileShape shape = variant(weights).shape();
  return device_.sm_count / shape.cluster * shape.cluster * tune("TS_PER_SM", hopper_ ? 1 : shape.resident);
}

Product Tiling::product(const PackedMatrix& weights, const TileList& list) const {
  const TileShape shape = variant(weights).shape();
  const int sharers = blocks(weights) / shape.cluster;
  runtime::require(int64_t{most_tiles()} * weights.panels * weights.steps < kIntMax / 2, "the ", load_.most_rows,
                   " routed tokens are too many for one call with weights of this size; split the batch");
  // With many items a block, taking them in turn balances as well, and neighbours share weights in L2.
  const bool split = shape.can_split_steps() && (load_.expected_rows <= width_ || expected_tiles() * weights.panels < 8 * sharers);
  return {.list = list,
          .panels = weights.panels / shape.cluster,
          .steps = weights.steps,
          .blocks = sharers,
          .split_steps = tune("TS_SPLIT", split) != 0,
          .join_steps = tune("TS_JOIN", 4)};
}

}  // namespace tilesieve::moe::gpu
