#include "attention/warp_plan.h"

#include <algorithm>
#include <ranges>

#include "attention/box_plan.h"
#include "runtime/check.h"

namespace tilesieve::attention::warp {
namespace {

constexpr int kMostNarrowKeys = 256;

// Working out what a block meets, in units of the rest of its work on one stream.
constexpr double kLabellingCost = 0.8;
constexpr int kMostTurns = 32;

// The most that two stages may have while some blocks share an SM.
int rows_that_fit(const SweepShape& shape, const runtime::Device& device) {
  const int blocks = std::max(shape.resident, 2);
  return static_cast<int>((device.max_shared_bytes / blocks - shape.shared_bytes(0)) /
                          shape.other_row_bytes());
}

void plan_tiles(Plan& plan, const Tokens& tokens, const runtime::Device& device) {
  const SweepShape& shape = plan.variant.shape;
  int rows = std::max(shape.chunk, shape.fetched_rows());
  while (!shape.paired && rows < kSweepMaskTile && 4 * rows <= rows_that_fit(shape, device)) rows *= 2;
  plan.walk.stage_rows = rows;
  plan.walk.tiles = ceil_div(tokens.own_length, kSweepMaskTile) * (kSweepMaskTile / shape.own_rows());
  plan.shared_bytes = shape.shared_bytes(rows);
}

// A whole span in one stage needs no second buffer, and keeps all warps busy at once.
void plan_spans(Plan& plan, const Neighborhood& grid, const Demand& demand, const runtime::Device& device) {
  SweepShape& shape = plan.variant.shape;
  const Boxes boxes = attention::plan_spans(grid, shape.own_rows(), shape.warp_rows());
  const int grain = std::max(shape.fetched_rows(), 16);
  const int span = ceil_div(static_cast<int>(widest_span(grid, boxes, shape.own_side())), grain) * grain;
  const SweepShape staged_once = in_one_stage(shape, demand);
  if (demand.narrow && grid.extra_keys == 0 && staged_once.shared_bytes(span) <= device.max_shared_bytes / 3)
    shape = staged_once;
  const int least = std::max(shape.chunk, grain);
  const int extra_tiles = shape.own_side() == Side::kKeys ? ceil_div(grid.extra_keys, shape.own_rows()) : 0;
  plan.walk.boxes = boxes;
  plan.walk.stage_rows =
      shape.one_stage ? span : std::max(rows_that_fit(shape, device) / 2 / least, 1) * least;
  plan.walk.tiles = boxes.count + extra_tiles;
  plan.shared_bytes = shape.shared_bytes(plan.walk.stage_rows);
}

// How many streams a block takes in turn. More share its labels, but leave fewer blocks to fill the last
// wave.
int turns_of(const Plan& plan, std::int64_t streams, const runtime::Device& device) {
  if (!plan.variant.shape.one_stage || plan.walk.grid.grid_presence.data != nullptr) return 1;
  const std::int64_t wave =
      device.sm_count *
      std::min<std::int64_t>(plan.variant.shape.resident, device.max_shared_bytes / plan.shared_bytes);
  return std::ranges::min(std::views::iota(1, kMostTurns + 1), {}, [&](std::int64_t turns) {
    const std::int64_t waves = ceil_div(ceil_div(streams, turns) * plan.walk.tiles, wave);
    return static_cast<double>(waves) * (static_cast<double>(turns) + kLabellingCost);
  });
}

}  // namespace

runtime::Launch Plan::launch() const {
  return {.grid = {static_cast<unsigned>(walk.streams.count * walk.tiles),
                   static_cast<unsigned>(variant.shape.slices)},
          .threads = static_cast<unsigned>(variant.shape.threads()),
          .shared_bytes = static_cast<unsigned>(shared_bytes)};
}

Plan make_plan(Demand demand, const Tokens& tokens, const runtime::Device& device) {
  const bool on_grid = demand.mask == MaskKind::kNeighborhood;
  if (on_grid) {
    demand.rank = tokens.grid.rank();
    demand.narrow = tokens.grid.window_keys() + tokens.grid.extra_keys <= kMostNarrowKeys;
  }
  Plan plan = {.variant = variant_for(demand, device.max_shared_bytes),
               .walk = {.mask = tokens.mask, .grid = tokens.grid}};
  if (on_grid) {
    plan_spans(plan, tokens.grid, demand, device);
  } else {
    plan_tiles(plan, tokens, device);
  }

  const std::int64_t streams = std::int64_t{tokens.batch} * tokens.heads;
  const std::int64_t blocks = streams * std::max<int>(plan.walk.tiles, 1);
  runtime::require<Unsupported>(blocks <= kMaxTokens, "batch x heads x tiles is ", blocks,
                                ", but one call on the GPU takes at most ", kMaxTokens);
  // Streams that advance side by side keep their others in L2. Under a narrow window any number can, and all
  // heads of a token then cross the memory bus together.
  const std::int64_t stream_bytes =
      std::int64_t{std::max(tokens.other_length, 1)} * plan.variant.shape.other_row_bytes();
  const std::int64_t section =
      demand.narrow ? tokens.heads : std::min(device.l2_bytes / 3 / stream_bytes, streams);
  plan.walk.all_streams = static_cast<int>(streams);
  const int turns = turns_of(plan, streams, device);
  plan.walk.streams = {ceil_div(plan.walk.all_streams, turns), tokens.heads, 1,
                       std::max(static_cast<int>(section), 1)};
  return plan;
}

}  // namespace tilesieve::attention::warp
