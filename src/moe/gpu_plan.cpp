#include "moe/gpu_plan.h"

#include <algorithm>
#include <cmath>

#include "moe/native.h"
#include "runtime/check.h"
#include "runtime/settings.h"

namespace tilesieve::moe::gpu {
namespace {

Multiplier multiplier_for(const runtime::Device& device, WeightOrder order) {
  if (order == WeightOrder::kNativeFp4) return native::multiplier(device).value();
  const bool hopper = device.compute_capability == 90 && !runtime::warp_level_forced();
  return hopper ? Multiplier::kSm90 : Multiplier::kSm80;
}

TileShape shape_for(const runtime::Device& device, WeightOrder order, const Load& load, int fewest_panels) {
  const auto [narrow, middle, wide] = shapes_of(multiplier_for(device, order));
  // An expert that overflows its tile has its weights dequantised twice, so leave room for chance.
  const double rows =
      std::min<double>(load.expected_rows + 2 * std::sqrt(load.expected_rows), load.most_rows_each);
  if (rows <= narrow.width) return narrow;
  if (rows <= middle.width) return middle;
  // Only tiles that can split their steps fill the card with few items.
  const double tiles = load.experts * std::ceil(load.expected_rows / wide.width);
  const bool few_items = tiles * fewest_panels < device.sm_count / 2.0;
  return few_items && !can_split_steps(wide.width) ? middle : wide;
}

int most_parts(int width, int steps) {
  constexpr int kJoinSteps = 4;  // joining sums takes about as long as so many
  constexpr int kFewestStepsSplit = 10;
  constexpr int kFewestTokensSplitOff = 48;  // a narrower tile is no quicker
  if (!can_split_steps(width)) return width / kFewestTokensSplitOff;
  return steps < kFewestStepsSplit ? 1 : steps / kJoinSteps;
}

}  // namespace

Tiling::Tiling(const runtime::Device& device, WeightOrder order, const Load& load, int fewest_panels)
    : load_(load),
      shape_(shape_for(device, order, load, fewest_panels)),
      blocks_(device.sm_count *
              std::clamp(device.max_shared_bytes / shape_.shared_bytes(), 1, shape_.resident)) {}

int Tiling::most_tiles() const {
  return std::min(load_.experts, load_.most_rows) + load_.most_rows / shape_.width;
}

// The last tile may be fetched one group wider than it is.
int Tiling::most_groups() const {
  return std::min(load_.experts, load_.most_rows) + load_.most_rows / kGroupRows + 1;
}

Product Tiling::product(const PackedMatrix& weights, const TileList& list) const {
  runtime::require(int64_t{most_tiles()} * weights.panels * weights.steps < kIntMax / 2, "the ",
                   load_.most_rows,
                   " routed tokens are too many for one call with weights of this size; split the batch");
  return {.list = list,
          .panels = weights.panels,
          .steps = weights.steps,
          .blocks = blocks_,
          .most_parts = most_parts(shape_.width, weights.steps)};
}

}  // namespace tilesieve::moe::gpu
