#include "moe/variants.h"

#include "runtime/check.h"

namespace tilesieve::moe {

using runtime::concat;

TileShape ProductVariant::shape() const {
  if (!tune.empty()) {
    TileShape s;
    sscanf(tune.c_str(), "%d,%d,%d,%d,%d,%d,%d", &s.width, &s.stages, &s.bands, &s.resident, &s.cluster, &s.batch, &s.pending);
    return s;
  }
  if (!hopper) return width == 16 ? TileShape{16, 6, 2, 2, 1, 1, 1} : TileShape{64, 3, 2, 1, 1, 1, 1};
  const int cluster = paired ? 2 : 1;
  switch (width) {
    case 16: return {16, 7, 2, 2, 1, 4, 1};
    case 64: return {64, 7, 1, 1, 1, 4, 1};
    case 128: return {128, 4, 2, 1, cluster, 2, 1};
    default: return {192, 3, 2, 1, cluster, 1, 1};
  }
}

unsigned ProductVariant::threads() const {
  const int fetching = !hopper ? 0 : width > 64 ? 128 : 64;
  return static_cast<unsigned>(shape().warpgroups() * 128 + fetching);
}

runtime::KernelSpec ProductVariant::spec() const {
  const std::string_view kernel = hopper ? "sm90_product" : "sm80_product";
  const TileShape s = shape();
  return {.name = concat("moe_", kernel, ".w", width, s.cluster > 1 ? ".paired" : ""),
          .source = concat("#include \"moe/", kernel, ".cuh\"\nusing namespace tilesieve::moe;\n"),
          .entry = concat(kernel, "<TileShape{", s.width, ',', s.stages, ',', s.bands, ',', s.resident, ',', s.cluster, ',', s.batch, ',', s.pending, "}>")};
}

runtime::KernelSpec PassVariant::spec() const {
  return {.name = concat("moe_", name),
          .source = concat("#include \"moe/", header, "\"\nusing namespace tilesieve::moe;\n"),
          .entry = std::string(entry)};
}

std::vector<runtime::KernelSpec> kernel_specs(int compute_capability) {
  std::vector<runtime::KernelSpec> specs;
  for (const PassVariant& pass : {kCountRoutes, kPlanRows, kPlanPadded, kListTiles, kGather, kPlanAndGather,
                                  kExpand, kCombineFew, kCombineMany}) {
    specs.push_back(pass.spec());
  }
  for (const int width : {16, 64}) specs.push_back(ProductVariant{false, width}.spec());
  if (compute_capability != 90) return specs;
  for (const int width : {16, 64, 128, 192}) {
    specs.push_back(ProductVariant{true, width}.spec());
    if (width > 64) specs.push_back(ProductVariant{true, width, true}.spec());
  }
  return specs;
}

}  // namespace tilesieve::moe
