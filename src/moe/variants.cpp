#include "moe/variants.h"

#include "runtime/check.h"

namespace tilesieve::moe {

namespace {

using runtime::concat;
using Specs = std::vector<runtime::KernelSpec>;

void add_products(Specs& specs, Multiplier multiplier) {
  for (const TileShape& shape : shapes_of(multiplier)) specs.push_back(ProductVariant{shape}.spec());
}

void add_passes(Specs& specs, const TokenPasses& passes) {
  for (const PassVariant& pass : {passes.gather, passes.plan_and_gather, passes.expand, passes.receive})
    specs.push_back(pass.spec());
}

}  // namespace

runtime::KernelSpec ProductVariant::spec() const {
  constexpr std::array kKernels = {"sm80_product", "sm90_product", "sm100_product", "sm120_product",
                                   "sm120_product"};
  const auto [multiplier, width, stages, bands, resident] = shape;
  const int number = static_cast<int>(multiplier);
  const std::string_view kernel = kKernels.at(number);
  return {.name = concat("moe_", kernel, multiplier == Multiplier::kSm120Twin ? "_twin" : "", ".w", width),
          .source = concat("#include \"moe/", kernel, ".cuh\"\nusing namespace tilesieve::moe;\n"),
          .entry = concat(kernel, "<TileShape{Multiplier{", number, "},", width, ',', stages, ',', bands, ',',
                          resident, "}>")};
}

runtime::KernelSpec PassVariant::spec() const {
  return {.name = concat("moe_", name),
          .source = concat("#include \"moe/", header, "\"\nusing namespace tilesieve::moe;\n"),
          .entry = std::string(entry)};
}

Specs native_kernel_specs(Multiplier multiplier) {
  Specs specs;
  add_products(specs, multiplier);
  add_passes(specs, kCodePasses);
  return specs;
}

Specs kernel_specs(int compute_capability) {
  // The twin runs anywhere, but is listed only for the GPU on which it is tested.
  const bool hopper = compute_capability == 90;
  const auto native = hopper ? Multiplier::kSm120Twin : native_multiplier(compute_capability);
  Specs specs = native ? native_kernel_specs(*native) : Specs{};
  for (const PassVariant& pass :
       {kCountRoutes, kPlanRows, kPlanPadded, kListTiles, kCombineFew, kCombineMany, kDirectGateUp,
        kDirectDown, kAddressRoutes, kSortRoutes, kListTickets, kPackRows}) {
    specs.push_back(pass.spec());
  }
  add_passes(specs, kValuePasses);
  add_products(specs, Multiplier::kSm80);
  if (hopper) add_products(specs, Multiplier::kSm90);
  return specs;
}

}  // namespace tilesieve::moe
