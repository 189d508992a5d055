// The kernel that runs each pass. None depends on sizes or options.
#pragma once

#include <string_view>
#include <vector>

#include "moe/padded_passes.h"
#include "runtime/kernel.h"

namespace tilesieve::moe::padded {

struct Variant {
  std::string_view name;
  std::string_view pass;

  auto operator<=>(const Variant&) const = default;
  runtime::KernelSpec spec() const;
};

template <class Pass>
extern const Variant kVariant;

template <>
inline constexpr Variant kVariant<QuantizePass> = {"quantize", "QuantizePass"};
template <>
inline constexpr Variant kVariant<ActivatePass> = {"activate", "ActivatePass"};
template <>
inline constexpr Variant kVariant<CopyPass> = {"copy", "CopyPass"};

std::vector<runtime::KernelSpec> kernel_specs(int compute_capability);

}  // namespace tilesieve::moe::padded
