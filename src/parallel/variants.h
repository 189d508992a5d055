// The variants of the kernel that joins a part to a total.
#pragma once

#include <vector>

#include "runtime/element_type.h"
#include "runtime/kernel.h"

namespace tilesieve::parallel {

inline constexpr int kWidestPiece = 8;

struct JoinVariant {
  ElementType total;
  ElementType part;
  int width;  // elements that move at once

  auto operator<=>(const JoinVariant&) const = default;
  runtime::KernelSpec spec() const;
};

std::vector<runtime::KernelSpec> kernel_specs(int compute_capability);

}  // namespace tilesieve::parallel
