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
  return workspace_on(q.device, "q's", workspace);
}

}  // namespace tilesieve::ffi
