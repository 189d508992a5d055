#include "runtime/tensor.h"

#include <functional>
#include <numeric>
#include <ostream>

namespace tilesieve {

std::ostream& operator<<(std::ostream& out, ElementType type) { return out << runtime::data_type(type); }

namespace runtime {
namespace {

std::int64_t product(std::span<const std::int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies{});
}

std::int64_t row_major_stride(const Tensor& tensor, int axis) {
  return product(shape(tensor).sizes.subspan(axis + 1));
}

}  // namespace

std::ostream& print(std::ostream& out, DLDataType type) {
  const int bits = type.bits;
  switch (type.code) {
    case kDLBool:
      return out << "bool";
    case kDLInt:
      return out << "int" << bits;
    case kDLUInt:
      return out << "uint" << bits;
    case kDLBfloat:
      return out << "bfloat" << bits;
    case kDLComplex:
      return out << "complex" << bits;
    case kDLOpaqueHandle:
      return out << "handle";
    case kDLFloat8_e4m3fn:
      return out << "float8_e4m3fn";
    case kDLFloat8_e4m3fnuz:
      return out << "float8_e4m3fnuz";
    case kDLFloat8_e5m2:
      return out << "float8_e5m2";
    default:  // IEEE, and the many narrow formats
      return out << "float" << bits;
  }
}

std::ostream& print(std::ostream& out, DLDevice device) {
  switch (device.device_type) {
    case kDLCPU:
      return out << "cpu";
    case kDLCUDA:
      return out << "cuda:" << device.device_id;
    default:
      return out << "DLPack device type " << static_cast<int>(device.device_type);
  }
}

std::optional<ElementType> element_type(const Tensor& tensor) {
  using enum ElementType;
  for (const ElementType type : {kFloat16, kBFloat16, kFloat32, kFloat64}) {
    if (tensor.dtype == data_type(type)) return type;
  }
  return std::nullopt;
}

std::ostream& operator<<(std::ostream& out, Shape shape) {
  out << '[';
  const char* separator = "";
  for (const std::int64_t extent : shape.sizes) {
    out << separator << extent;
    separator = ", ";
  }
  return out << ']';
}

std::int64_t stride(const Tensor& tensor, int axis) {
  return tensor.strides != nullptr ? tensor.strides[axis] : row_major_stride(tensor, axis);
}

std::int64_t element_count(const Tensor& tensor) { return product(shape(tensor).sizes); }

bool is_contiguous(const Tensor& tensor) {
  if (element_count(tensor) == 0) return true;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    if (size(tensor, axis) != 1 && stride(tensor, axis) != row_major_stride(tensor, axis)) return false;
  }
  return true;
}

}  // namespace runtime
}  // namespace tilesieve
