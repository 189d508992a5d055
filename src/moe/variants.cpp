#include "moe/variants.h"

#include "runtime/check.h"

namespace tilesieve::moe {

using runtime::concat;

runtime::KernelSpec ProductVariant::spec() const {
  const auto [hopper, width, stages, bands, resident] = shape;
  const std::string_view kernel = hopper ? "sm90_product" : "sm80_product";
  return {.name = concat("moe_", kernel, ".w", width),
          .source = concat("#include \"moe/", kernel, ".cuh\"\nusing namespace tilesieve::moe;\n"),
          .entry = concat(kernel, "<TileShape{", hopper, ',', width, ',', stages, ',', bands, ',', resident,
                          "}>")};
}

runtime::KernelSpec PassVariant::spec() const {
  return {.name = concat("moe_", name),
          .source = concat("#include \"moe/", header, "\"\nusing namespace tilesieve::moe;\n"),
          .entry = std::string(entry)};
}

std::vector<runtime::KernelSpec> kernel_specs(int compute_capability) {
  std::vector<runtime::KernelSpec> specs;
  for (const PassVariant& pass :
       {kCountRoutes, kPlanRows, kPlanPadded, kListTiles, kGather, kPlanAndGather, kExpand, kCombineFew,
        kCombineMany, kAddressRoutes, kSortRoutes, kListTickets, kPackRows, kReceive}) {
    specs.push_back(pass.spec());
  }
  for (const TileShape& shape : kWarpLevelShapes) specs.push_back(ProductVariant{shape}.spec());
  if (compute_capability != 90) return specs;
  for (const TileShape& shape : kHopperShapes) specs.push_back(ProductVariant{shape}.spec());
  return specs;
}

}  // namespace tilesieve::moe
