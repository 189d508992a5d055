#include "runtime/host_tensor.h"

#include <cstdlib>

#include "runtime/device.h"
#include "runtime/settings.h"
#include "runtime/tensor.h"

namespace tilesieve::runtime {

bool debug_can_read(DLDevice where, Stream stream) {
  if (!debug_enabled()) return false;
  if (where.device_type == kDLCPU) return true;
  const ContextGuard context(device(where.device_id));
  return !is_capturing(stream);
}

HostTensor::HostTensor(const Tensor& tensor, Stream stream) : tensor_(tensor) {
  tensor_.device = {kDLCPU, 0};
  if (tensor.device.device_type == kDLCPU || element_count(tensor) == 0) return;

  // Everything from the lowest element to the highest, so that the strides still hold.
  const int width = tensor.dtype.bits / 8;
  std::int64_t bytes_below = 0;
  std::int64_t bytes_above = width;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    const std::int64_t reach = (size(tensor, axis) - 1) * stride(tensor, axis) * width;
    (reach < 0 ? bytes_below : bytes_above) += std::abs(reach);
  }
  copy_.resize(bytes_below + bytes_above);
  const ContextGuard context(device(tensor.device.device_id));
  copy_to_host(copy_.data(), data<std::byte>(tensor) - bytes_below, copy_.size(), stream);
  tensor_.data = copy_.data();
  tensor_.byte_offset = bytes_below;
}

}  // namespace tilesieve::runtime
