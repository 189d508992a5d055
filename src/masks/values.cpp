#include "masks/values.h"

#include "runtime/device.h"
#include "runtime/tensor.h"

namespace tilesieve::masks {

IntegerView integers(const Tensor& tensor, int rank) {
  IntegerView view = {.data = runtime::data(tensor), .strides = {}, .width = tensor.dtype.bits / 8};
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    if (tensor.shape[axis] > 1) view.strides[rank - tensor.ndim + axis] = runtime::stride(tensor, axis);
  }
  return view;
}

HostIntegers::HostIntegers(const Tensor& tensor, int rank, Stream stream) : view_(integers(tensor, rank)) {
  if (tensor.device.device_type == kDLCPU || runtime::element_count(tensor) == 0) return;

  // Everything from the lowest element to the highest, so that the strides still hold.
  int64_t bytes_below = 0;
  int64_t bytes_above = view_.width;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    const int64_t reach = (tensor.shape[axis] - 1) * runtime::stride(tensor, axis) * view_.width;
    (reach < 0 ? bytes_below : bytes_above) += std::abs(reach);
  }
  copy_.resize(bytes_below + bytes_above);
  const runtime::ContextGuard context(runtime::device(tensor.device.device_id));
  runtime::copy_to_host(copy_.data(), runtime::data<std::byte>(tensor) - bytes_below, copy_.size(), stream);
  view_.data = copy_.data() + bytes_below;
}

}  // namespace tilesieve::masks
