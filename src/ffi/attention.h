// What the exports of masked and neighborhood attention share.
#pragma once

#include "ffi/common.h"

namespace tilesieve::ffi {

using OptionalTensor = Optional<TensorView>;

template <class T>
std::optional<T> value_of(const Optional<T>& number) {
  return number.has_value() ? std::optional(number.value()) : std::nullopt;
}

inline Workspace workspace_beside(const Tensor& q, TensorView workspace) {
  runtime::require(view(workspace).device == q.device, "workspace is on ", workspace.device(),
                   ", but must be on q's device, ", q.device);
  return workspace_of(workspace);
}

}  // namespace tilesieve::ffi
