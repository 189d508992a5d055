#include "parallel/variants.h"

#include "runtime/check.h"
#include "runtime/spelling.h"

namespace tilesieve::parallel {

runtime::KernelSpec JoinVariant::spec() const {
  using runtime::concat;
  using runtime::spell;
  return {.name = concat("parallel_join.", spell(part).label, ".into_", spell(total).label, ".x", width),
          .source = "#include \"parallel/join.cuh\"\n",
          .entry = concat("tilesieve::parallel::join<", spell(total).code, ", ", spell(part).code, ", ",
                          width, '>')};
}

std::vector<runtime::KernelSpec> kernel_specs(int /*compute_capability*/) {
  std::vector<runtime::KernelSpec> specs;
  for (const ElementType part : {ElementType::kBFloat16, ElementType::kFloat16}) {
    for (const ElementType total : {part, ElementType::kFloat32})
      specs.push_back(JoinVariant{total, part, kWidestPiece}.spec());
  }
  return specs;
}

}  // namespace tilesieve::parallel
