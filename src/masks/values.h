// Reads the tensors of a description.
#pragma once

#include <optional>

#include "masks/integers.h"
#include "runtime/host_tensor.h"
#include "tilesieve/core.h"

namespace tilesieve::masks {

// The tensor with `rank` axes: missing ones come first, and they and those of size 1 broadcast.
IntegerView integers(const Tensor& tensor, int rank);

inline IntegerView integers(const std::optional<Tensor>& tensor, int rank) {
  return tensor ? integers(*tensor, rank) : IntegerView{};
}

// An axis counted from the last, which is 1; a missing one has size 1.
inline int64_t size_from_end(const Tensor& tensor, int axis) {
  return axis <= tensor.ndim ? tensor.shape[tensor.ndim - axis] : 1;
}

// The same view for the host to read. A GPU's tensor is copied, which waits for the stream.
class HostIntegers {
 public:
  HostIntegers(const Tensor& tensor, int rank, Stream stream);

  int64_t at(int first, int second = 0, int third = 0) const { return view_.at(first, second, third); }

 private:
  runtime::HostTensor host_;
  IntegerView view_;
};

}  // namespace tilesieve::masks
