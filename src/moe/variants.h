// The compile-time variants of the experts' GPU kernels. None depends on sizes, counts or the activation.
#pragma once

#include <array>
#include <compare>
#include <string_view>
#include <tuple>
#include <vector>

#include "moe/params.h"
#include "runtime/kernel.h"

namespace tilesieve::moe {

// From narrow to wide.
using TileShapes = std::array<TileShape, 3>;
inline constexpr TileShapes kHopperShapes = {{
    {.hopper = true, .width = 48, .stages = 8, .bands = 1, .resident = 1},
    {.hopper = true, .width = 96, .stages = 5, .bands = 1, .resident = 1},
    {.hopper = true, .width = 192, .stages = 3, .bands = 2, .resident = 1},
}};
inline constexpr TileShapes kWarpLevelShapes = {{
    {.hopper = false, .width = 16, .stages = 6, .bands = 2, .resident = 2},
    {.hopper = false, .width = 32, .stages = 4, .bands = 2, .resident = 2},
    {.hopper = false, .width = 64, .stages = 3, .bands = 2, .resident = 1},
}};

struct ProductVariant {
  TileShape shape;

  bool operator<(const ProductVariant& other) const {
    return std::tie(shape.hopper, shape.width) < std::tie(other.shape.hopper, other.shape.width);
  }
  runtime::KernelSpec spec() const;
};

// One of the kernels around the products.
struct PassVariant {
  std::string_view name;
  std::string_view header;
  std::string_view entry;

  auto operator<=>(const PassVariant&) const = default;
  runtime::KernelSpec spec() const;
};

inline constexpr PassVariant kCountRoutes = {"count_routes", "plan.cuh", "count_routes"};
inline constexpr PassVariant kPlanRows = {"plan_rows", "plan.cuh", "plan_rows"};
inline constexpr PassVariant kPlanPadded = {"plan_padded", "plan.cuh", "plan_padded"};
inline constexpr PassVariant kListTiles = {"list_tiles", "plan.cuh", "list_tiles"};
inline constexpr PassVariant kGather = {"gather.planned", "gather.cuh", "gather<false>"};
inline constexpr PassVariant kPlanAndGather = {"gather.planning", "gather.cuh", "gather<true>"};
inline constexpr PassVariant kExpand = {"expand", "expand.cuh", "expand"};
inline constexpr PassVariant kCombineFew = {"combine.few", "combine.cuh", "combine<2, 2>"};
inline constexpr PassVariant kCombineMany = {"combine.many", "combine.cuh", "combine<8, 1>"};
inline constexpr PassVariant kAddressRoutes = {"dispatch.address", "dispatch.cuh", "dispatch_routes<false>"};
inline constexpr PassVariant kSortRoutes = {"sort_routes", "plan.cuh", "sort_routes"};
inline constexpr PassVariant kListTickets = {"dispatch.list", "dispatch.cuh", "dispatch_routes<true>"};
inline constexpr PassVariant kPackRows = {"pack_rows", "send.cuh", "pack_rows"};
inline constexpr PassVariant kReceive = {"receive", "receive.cuh", "receive"};

std::vector<runtime::KernelSpec> kernel_specs(int compute_capability);

}  // namespace tilesieve::moe
