// Lets checks read the values of a tensor on any device.
#pragma once

#include <cstddef>
#include <vector>

#include "tilesieve/core.h"

namespace tilesieve::runtime {

// Whether the debug switch is on and the host may wait for the device's values.
bool debug_can_read(DLDevice where, Stream stream);

// The same shape and strides in host memory. A GPU's tensor is copied, which waits for the stream.
class HostTensor {
 public:
  HostTensor(const Tensor& tensor, Stream stream);
  HostTensor(const HostTensor&) = delete;
  HostTensor& operator=(const HostTensor&) = delete;

  const Tensor& tensor() const { return tensor_; }

 private:
  Tensor tensor_;
  std::vector<std::byte> copy_;
};

}  // namespace tilesieve::runtime
