// The compile-time variants of the experts' GPU kernels. None depends on sizes, counts or the activation.
#pragma once

#include <array>
#include <compare>
#include <optional>
#include <string_view>
#include <tuple>
#include <vector>

#include "moe/params.h"
#include "runtime/kernel.h"

namespace tilesieve::moe {

// From narrow to wide.
using TileShapes = std::array<TileShape, 3>;

constexpr TileShapes shapes_of(Multiplier multiplier) {
  using enum Multiplier;
  // The multiplier, the width, the stages, the bands and the resident blocks.
  switch (multiplier) {
    case kSm80:
      return {{{kSm80, 16, 6, 2, 2}, {kSm80, 32, 4, 2, 2}, {kSm80, 64, 3, 2, 1}}};
    case kSm90:
      return {{{kSm90, 48, 8, 1, 1}, {kSm90, 96, 5, 1, 1}, {kSm90, 192, 3, 2, 1}}};
    case kSm100:
      return {{{kSm100, 32, 14, 2, 1}, {kSm100, 64, 12, 2, 1}, {kSm100, 128, 9, 2, 1}}};
    default:  // the twin has sm_120's
      return {{{multiplier, 16, 7, 2, 1}, {multiplier, 64, 5, 2, 1}, {multiplier, 128, 3, 2, 1}}};
  }
}

struct ProductVariant {
  TileShape shape;

  bool operator<(const ProductVariant& other) const {
    return std::tie(shape.multiplier, shape.width) < std::tie(other.shape.multiplier, other.shape.width);
  }
  runtime::KernelSpec spec() const;
};

// One of the kernels that have no TileShape.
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
inline constexpr PassVariant kCombineFew = {"combine.few", "combine.cuh", "combine<2, 2>"};
inline constexpr PassVariant kCombineMany = {"combine.many", "combine.cuh", "combine<8, 1>"};
inline constexpr PassVariant kDirectGateUp = {"direct.gate_up", "direct.cuh", "direct_gate_up"};
inline constexpr PassVariant kDirectDown = {"direct.down", "direct.cuh", "direct_down"};
inline constexpr PassVariant kAddressRoutes = {"dispatch.address", "dispatch.cuh", "dispatch_routes<false>"};
inline constexpr PassVariant kSortRoutes = {"sort_routes", "plan.cuh", "sort_routes"};
inline constexpr PassVariant kListTickets = {"dispatch.list", "dispatch.cuh", "dispatch_routes<true>"};
inline constexpr PassVariant kPackRows = {"pack_rows", "send.cuh", "pack_rows"};

// The kernels that fill a TokenOperand.
struct TokenPasses {
  PassVariant gather;
  PassVariant plan_and_gather;
  PassVariant expand;
  PassVariant receive;
};

inline constexpr TokenPasses kValuePasses = {
    .gather = {"gather.planned", "gather.cuh", "gather<TokenGroup, false>"},
    .plan_and_gather = {"gather.planning", "gather.cuh", "gather<TokenGroup, true>"},
    .expand = {"expand", "expand.cuh", "expand<TokenGroup>"},
    .receive = {"receive", "receive.cuh", "receive<TokenGroup>"}};
inline constexpr TokenPasses kCodePasses = {
    .gather = {"gather.planned.coded", "gather.cuh", "gather<CodedGroup, false>"},
    .plan_and_gather = {"gather.planning.coded", "gather.cuh", "gather<CodedGroup, true>"},
    .expand = {"expand.coded", "expand.cuh", "expand<CodedGroup>"},
    .receive = {"receive.coded", "receive.cuh", "receive<CodedGroup>"}};

// The FP4 instruction that such a GPU has.
constexpr std::optional<Multiplier> native_multiplier(int compute_capability) {
  if (compute_capability == 100 || compute_capability == 103) return Multiplier::kSm100;
  if (compute_capability == 120 || compute_capability == 121) return Multiplier::kSm120;
  return std::nullopt;
}

// The products on an FP4 instruction, and the kernels that only they need.
std::vector<runtime::KernelSpec> native_kernel_specs(Multiplier multiplier);

std::vector<runtime::KernelSpec> kernel_specs(int compute_capability);

}  // namespace tilesieve::moe
