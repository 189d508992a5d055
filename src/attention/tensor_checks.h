// The checks of single tensors that masked and neighborhood attention share.
#pragma once

#include "attention/problem.h"
#include "runtime/tensor.h"

namespace tilesieve::attention {

inline constexpr DLDataType kE4m3{kDLFloat8_e4m3fn, 8, 1};

enum class Access : std::uint8_t { kRead, kWrite };

struct NamedTensor {
  const char* name;
  const Tensor& tensor;
};

// Of a [batch, tokens, heads, size] tensor.
struct OperandShape {
  int batch;
  int tokens;
  int heads;
  int channels;
};

OperandShape checked_shape(NamedTensor given);

// Takes the device and the dtype from one tensor of a call, and holds the others to them.
class TensorChecks {
 public:
  explicit TensorChecks(NamedTensor leader, bool takes_fp8 = false);
  explicit TensorChecks(const Problem& problem)
      : leader_("q"), device_(problem.device), element_(problem.element), fp8_(problem.fp8.has_value()) {}

  DLDevice device() const { return device_; }
  ElementType element() const { return element_; }
  // If so, operands that are read are e4m3, and those that are written bfloat16.
  bool fp8() const { return fp8_; }

  Operand operand(NamedTensor given, OperandShape shape, Access access) const;
  // These two return the tensor's data.
  void* wide(NamedTensor given, runtime::Shape shape, Access access) const;
  const unsigned char* flags(NamedTensor given, runtime::Shape shape) const;
  Descale descale(const char* name, const std::optional<Tensor>& given, OperandShape of) const;

 private:
  void* checked_data(NamedTensor given, DLDataType type, runtime::Shape shape, Access access) const;

  const char* leader_;
  DLDevice device_;
  ElementType element_;
  bool fp8_;
};

}  // namespace tilesieve::attention
