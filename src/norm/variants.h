// The compile-time variants of the norms' kernels. None depends on the number of rows, and the width only
// picks one of a few shapes.
#pragma once

#include <compare>
#include <vector>

#include "norm/gpu_params.h"
#include "norm/problem.h"
#include "runtime/kernel.h"

namespace tilesieve::norm {

struct SweepVariant {
  Operator op;
  TeamShape shape;

  auto operator<=>(const SweepVariant&) const = default;
  runtime::KernelSpec spec() const;
};

struct SumVariant {
  ElementType type;

  auto operator<=>(const SumVariant&) const = default;
  runtime::KernelSpec spec() const;
};

std::vector<runtime::KernelSpec> kernel_specs(int compute_capability);

}  // namespace tilesieve::norm
