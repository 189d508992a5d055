// The compile-time variants of the experts' GPU kernels. None depends on sizes, counts or the activation.
#pragma once

#include <compare>
#include <string_view>
#include <vector>

#include "moe/params.h"
#include "runtime/kernel.h"

namespace tilesieve::moe {

struct ProductVariant {
  bool hopper;  // else warp-level
  int width;
  bool paired = false;
  std::string tune;

  auto operator<=>(const ProductVariant&) const = default;

  TileShape shape() const;
  unsigned threads() const;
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

std::vector<runtime::KernelSpec> kernel_specs(int compute_capability);

}  // namespace tilesieve::moe
