#include "masks/variants.h"

#include "runtime/check.h"

namespace tilesieve::masks {
namespace {

template <class... Steps>
std::vector<runtime::KernelSpec> specs_of() {
  return {kVariant<Steps>.spec()...};
}

}  // namespace

runtime::KernelSpec Variant::spec() const {
  return {.name = runtime::concat("mask_", name),
          .source = runtime::concat("#include \"masks/", header, "\"\nusing namespace tilesieve::masks;\n"),
          .entry = std::string(entry)};
}

std::vector<runtime::KernelSpec> kernel_specs(int /*compute_capability*/) {
  return specs_of<SumLengths, MarkStarts, WriteBounds<IntervalRule>, WriteBounds<WindowRule>,
                  WriteBounds<DocumentRule<OffsetTable>>, WriteBounds<DocumentRule<StartBitmap>>,
                  WriteBounds<PrefixRule>, WriteBounds<SharedPromptRule>, WriteBounds<SelectionRule>,
                  Schedule, CountTiles, Expand>();
}

}  // namespace tilesieve::masks
