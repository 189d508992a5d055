#include "masks/values.h"

#include "runtime/tensor.h"

namespace tilesieve::masks {

IntegerView integers(const Tensor& tensor, int rank) {
  IntegerView view = {.data = runtime::data(tensor), .strides = {}, .width = tensor.dtype.bits / 8};
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    if (tensor.shape[axis] > 1) view.strides[rank - tensor.ndim + axis] = runtime::stride(tensor, axis);
  }
  return view;
}

HostIntegers::HostIntegers(const Tensor& tensor, int rank, Stream stream)
    : host_(tensor, stream), view_(integers(host_.tensor(), rank)) {}

}  // namespace tilesieve::masks
