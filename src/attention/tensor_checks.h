// The checks of single tensors that masked and neighborhood attention share.
#pragma once

#include "attention/problem.h"
#include "runtime/tensor.h"

namespace tilesieve::attention {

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
  explicit TensorChecks(NamedTensor leader);
  explicit TensorChecks(const Problem& problem)
      : leader_("q"), device_(problem.device), element_(problem.element) {}

  DLDevice device() const { return device_; }
  ElementType element() const { return element_; }

  Operand operand(NamedTensor given, OperandShape shape, Access access) const;
  // These two return the tensor's data.
  void* wide(NamedTensor given, runtime::Shape shape, Access access) const;
  const unsigned char* flags(NamedTensor given, runtime::Shape shape) const;

 private:
  void* checked_data(NamedTensor given, DLDataType type, runtime::Shape shape, Access access) const;

  const char* leader_;
  DLDevice device_;
  ElementType element_;
};

}  // namespace tilesieve::attention
