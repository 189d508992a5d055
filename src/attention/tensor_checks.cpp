#include "attention/tensor_checks.h"

#include "runtime/check.h"

namespace tilesieve::attention {
namespace {

using runtime::require;
using runtime::size;
using runtime::stride;

ElementType checked_element(NamedTensor given, bool takes_fp8) {
  const auto& [name, tensor] = given;
  require<Unsupported>(tensor.device.device_type == kDLCPU || tensor.device.device_type == kDLCUDA, name,
                       " is on ", tensor.device, ", but attention runs on the CPU and on CUDA devices");
  if (takes_fp8 && tensor.dtype == kE4m3) return ElementType::kBFloat16;
  const std::optional<ElementType> element = runtime::element_type(tensor);
  require(element.has_value(), name, " has dtype ", tensor.dtype, ", but must be ",
          takes_fp8 ? "float8_e4m3fn, " : "", "float16, bfloat16, float32 or float64");
  return *element;
}

}  // namespace

OperandShape checked_shape(NamedTensor given) {
  const Tensor& tensor = given.tensor;
  const auto require_that = [&](bool condition, const auto&... rule) {
    require(condition, given.name, " has shape ", runtime::shape(tensor), ", but ", rule...);
  };
  require_that(tensor.ndim == 4, "must be [batch, tokens, heads, size]");
  require_that(size(tensor, 2) > 0 && size(tensor, 3) > 0, "must have at least one head and one channel");
  const auto extent = [&](int axis) {
    require_that(size(tensor, axis) <= kMaxTokens, "no axis may be longer than ", kMaxTokens);
    return static_cast<int>(size(tensor, axis));
  };
  return {extent(0), extent(1), extent(2), extent(3)};
}

TensorChecks::TensorChecks(NamedTensor leader, bool takes_fp8)
    : leader_(leader.name),
      device_(leader.tensor.device),
      element_(checked_element(leader, takes_fp8)),
      fp8_(leader.tensor.dtype == kE4m3) {}

Operand TensorChecks::operand(NamedTensor given, OperandShape shape, Access access) const {
  const std::int64_t sizes[] = {shape.batch, shape.tokens, shape.heads, shape.channels};
  const Tensor& tensor = given.tensor;
  const DLDataType type = fp8_ && access == Access::kRead ? kE4m3 : runtime::data_type(element_);
  return {checked_data(given, type, {sizes}, access), stride(tensor, 0), stride(tensor, 1), stride(tensor, 2),
          stride(tensor, 3)};
}

void* TensorChecks::wide(NamedTensor given, runtime::Shape shape, Access access) const {
  const ElementType type = element_ == ElementType::kFloat64 ? element_ : ElementType::kFloat32;
  return checked_data(given, runtime::data_type(type), shape, access);
}

const unsigned char* TensorChecks::flags(NamedTensor given, runtime::Shape shape) const {
  return static_cast<const unsigned char*>(checked_data(given, runtime::kBool, shape, Access::kRead));
}

Descale TensorChecks::descale(const char* name, const std::optional<Tensor>& given, OperandShape of) const {
  if (!given) return {};
  const Tensor& tensor = *given;
  const auto broadcast_stride = [&](int axis, int extent) -> std::int64_t {
    const bool repeats = axis < 0 || size(tensor, axis) == 1;
    require(tensor.ndim <= 2 && (repeats || size(tensor, axis) == extent), name, " has shape ",
            runtime::shape(tensor), ", but must broadcast to [batch, heads], here [", of.batch, ", ",
            of.heads, "]");
    return repeats ? 0 : stride(tensor, axis);
  };
  return {static_cast<const float*>(wide({name, tensor}, runtime::shape(tensor), Access::kRead)),
          broadcast_stride(tensor.ndim - 2, of.batch), broadcast_stride(tensor.ndim - 1, of.heads)};
}

void* TensorChecks::checked_data(NamedTensor given, DLDataType type, runtime::Shape shape,
                                 Access access) const {
  const auto& [name, tensor] = given;
  void* data = runtime::data(tensor);
  require(tensor.device == device_, name, " is on ", tensor.device, ", but must be on ", leader_,
          "'s device, ", device_);
  require(tensor.dtype == type, name, " has dtype ", tensor.dtype, ", but must be ", type);
  require(runtime::shape(tensor) == shape, name, " has shape ", runtime::shape(tensor), ", but must be ",
          shape);
  require(runtime::is_aligned(data, type.bits / 8), name, " starts at ", data,
          ", which must be a multiple of its element's size");
  require(access == Access::kRead || runtime::is_contiguous(tensor), name,
          " is written, so it must be contiguous");
  return data;
}

}  // namespace tilesieve::attention
