// One call of an operator in the padded layout: where it runs, and the checks of its tensors.
#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include "moe/checks.h"
#include "moe/padded_passes.h"

namespace tilesieve::moe::padded {

using MaybeTensor = std::optional<Tensor>;

// The size of one of a tensor's `rank` axes.
int checked_size(std::string_view name, const Tensor& tensor, int rank, int axis);

// Each method throws InvalidArgument unless its tensors are contiguous, on the device and as described.
struct Call {
  DLDevice device;
  Stream stream;

  template <class T>
  T* array(std::string_view name, const Tensor& tensor, DLDataType type,
           std::initializer_list<std::int64_t> sizes) const {
    check_array(name, tensor, device, type, sizes, kVectorAlignment);
    return runtime::data<T>(tensor);
  }

  // Of any shape with `count` elements.
  template <class T>
  T* flat(std::string_view name, const Tensor& tensor, DLDataType type, std::int64_t count) const {
    check_flat(name, tensor, type, count);
    return runtime::data<T>(tensor);
  }

  // `source` is what the columns were taken from.
  PaddedCodes codes(std::string_view source, std::int64_t columns, const Tensor& b_act,
                    const Tensor& sfb) const;
  Padding padding(const Tensor& counts, const Tensor& b_act) const;
  ExpertNumbers global_scales(const Tensor& gscale, int experts) const;

  Workspace workspace(const Tensor& buffer, std::size_t bytes) const {
    return {flat<void>("workspace", buffer, kUint8, static_cast<std::int64_t>(bytes)), bytes};
  }

  // With the debug switch on, names the first entry outside [low, high] among those that `is_read` accepts.
  void check_values(std::string_view name, const Tensor& tensor, std::int64_t low, std::int64_t high,
                    const std::function<bool(int at)>& is_read = nullptr) const;

 private:
  void check_flat(std::string_view name, const Tensor& tensor, DLDataType type, std::int64_t count) const;
};

void check_columns(std::string_view source, std::int64_t columns);
void check_capacity(std::int64_t experts, std::int64_t capacity);

// Scales may be uint8 or float8.
inline DLDataType scale_type(const Tensor& scales) { return scales.dtype.bits == 8 ? scales.dtype : kUint8; }

// Of int32 or int64.
inline Indices indices(const Tensor& tensor, int limit) {
  return {runtime::data(tensor), tensor.dtype == runtime::kInt64, limit};
}

}  // namespace tilesieve::moe::padded
