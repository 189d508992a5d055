#include "attention/hopper_maps.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "attention/box_plan.h"
#include "runtime/check.h"
#include "runtime/tensor_map.h"

namespace tilesieve::attention::hopper {
namespace {

using runtime::TensorMapAxis;

TensorMapAxis channels(const Placed& operand) {
  constexpr int kSlabColumns = 64;
  return {operand.columns, sizeof(std::uint16_t), kSlabColumns};
}

// The first `slots` of a box are a box too.
PlaneMap plane_map(const Problem& problem, const Placed& operand, const Neighborhood& grid,
                   const Boxes& boxes, int slots) {
  if (operand.tokens == 0) return {};  // cannot be encoded, and is never read
  struct Fold {
    std::int64_t count;
    std::int64_t stride;
  };
  const AlignedRows& rows = operand.rows;
  std::array<Fold, 2 + kGridAxes> folds = {
      {{problem.batch, rows.batch_stride}, {operand.heads, rows.head_stride}}};
  std::array<TensorMapAxis, kGridAxes> axes{};
  std::int64_t stride = rows.token_stride;
  for (int a = 0; a < kGridAxes; ++a) {
    const WindowAxis& axis = grid.axes[a];
    folds.at(2 + a) = {axis.dilation, stride};
    axes.at(a) = {axis.length / axis.dilation, stride * axis.dilation, std::min(boxes.axes[a].extent, slots)};
    slots /= axes.at(a).box;
    stride *= axis.length;
  }

  std::int64_t unit = rows.token_stride;
  for (const Fold& fold : folds) unit = std::gcd(unit, fold.count > 1 ? fold.stride : 0);
  std::int64_t planes = 1;
  for (const Fold& fold : folds) planes += (fold.count - 1) * (fold.stride / unit);
  runtime::require<Unsupported>(planes <= kIntMax, "a tensor spans ", planes, " steps of ", unit,
                                " bytes, but the GPU's copy engine takes at most ", kIntMax,
                                "; split the batch");
  const auto planes_of = [&](int fold) { return static_cast<int>(folds.at(fold).stride / unit); };
  return {runtime::make_tensor_map(problem.element, rows.data,
                                   {channels(operand), axes[0], axes[1], axes[2], {planes, unit, 1}}),
          planes_of(0),
          planes_of(1),
          {planes_of(2), planes_of(3), planes_of(4)}};
}

GridMap grid_map(const Problem& problem, const Placed& operand, const Boxes& boxes, int slots) {
  const auto& [x, y, z] = problem.neighborhood.axes;
  const Boxes::Axis& slowest = boxes.axes[kGridAxes - 1];
  return {.grid = plane_map(problem, operand, problem.neighborhood, boxes, slots),
          .boxes = boxes,
          .dilations = {x.dilation, y.dilation, z.dilation},
          .tile_shift = slowest.shift + std::countr_zero(static_cast<unsigned>(slowest.extent))};
}

}  // namespace

TensorMap SequenceMaps::of_queries(const Placed& operand, int slots) const {
  if (operand.tokens == 0) return {};
  const AlignedRows& rows = operand.rows;
  return runtime::make_tensor_map(problem.element, rows.data,
                                  {channels(operand),
                                   {operand.tokens, rows.token_stride, slots},
                                   {operand.heads, rows.head_stride, 1},
                                   {problem.batch, rows.batch_stride, 1}});
}

GridMap GridMaps::of_queries(const Placed& operand, int slots) const {
  return grid_map(problem, operand, mask.queries, slots);
}

GridMap GridMaps::of_keys(const PlacedKeys& operand, int slots) const {
  GridMap map = grid_map(problem, operand.main, mask.keys, slots);
  const Neighborhood line = {{{.length = operand.extra.tokens}}};
  map.extra =
      plane_map(problem, operand.extra, line, make_boxes(line, {slots, 1, 1}, Placement::kFixed), slots);
  return map;
}

}  // namespace tilesieve::attention::hopper
