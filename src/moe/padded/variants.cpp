#include "moe/padded/variants.h"

#include "runtime/check.h"

namespace tilesieve::moe::padded {

runtime::KernelSpec Variant::spec() const {
  return {.name = runtime::concat("moe_padded_rows.", name),
          .source = "#include \"moe/padded_rows.cuh\"\nusing namespace tilesieve::moe;\n",
          .entry = runtime::concat("padded_rows<", pass, ">")};
}

std::vector<runtime::KernelSpec> kernel_specs(int /*compute_capability*/) {
  return {kVariant<QuantizePass>.spec(), kVariant<ActivatePass>.spec(), kVariant<CopyPass>.spec()};
}

}  // namespace tilesieve::moe::padded
