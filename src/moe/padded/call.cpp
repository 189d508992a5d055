#include "moe/padded/call.h"

#include "runtime/check.h"
#include "runtime/host_tensor.h"

namespace tilesieve::moe::padded {

using runtime::element_count;
using runtime::require;
using runtime::shape;

int checked_size(std::string_view name, const Tensor& tensor, int rank, int axis) {
  require(tensor.ndim == rank, name, " has shape ", shape(tensor), ", but must have ", rank, " axes");
  require(tensor.shape[axis] <= kMaxRoutes, name, " has shape ", shape(tensor), ", but no axis may exceed ",
          kMaxRoutes);
  return static_cast<int>(tensor.shape[axis]);
}

void check_columns(std::string_view source, std::int64_t columns) {
  require(columns > 0 && columns <= kMaxWidth && columns % kBlockColumns == 0, source, " gives rows of ",
          columns, " values to quantise, but they must have a positive multiple of ", kBlockColumns,
          ", at most ", kMaxWidth);
}

void check_capacity(std::int64_t experts, std::int64_t capacity) {
  require(experts >= 1 && experts <= kMaxExperts, "there are ", experts, " experts, but must be from 1 to ",
          kMaxExperts);
  require(capacity >= 0 && capacity <= kMaxRoutes / experts, "cap is ", capacity, ", but must be from 0 to ",
          kMaxRoutes / experts, " for ", experts, " experts");
}

void Call::check_flat(std::string_view name, const Tensor& tensor, DLDataType type,
                      std::int64_t count) const {
  require(element_count(tensor) == count, name, " has shape ", shape(tensor), ", but must have ", count,
          " elements");
  require(runtime::is_contiguous(tensor), name, " must be contiguous");
  Tensor line = tensor;
  line.ndim = 1;
  line.shape = &count;
  line.strides = nullptr;
  check_array(name, line, device, type, {count}, kVectorAlignment);
}

PaddedCodes Call::codes(std::string_view source, std::int64_t columns, const Tensor& b_act,
                        const Tensor& sfb) const {
  const int experts = checked_size("b_act", b_act, 3, 0);
  const int capacity = checked_size("b_act", b_act, 3, 1);
  check_capacity(experts, capacity);
  check_columns(source, columns);
  PaddedCodes codes = {
      .codes = array<unsigned char>("b_act", b_act, kUint8, {experts, capacity, columns / 2}),
      .capacity = capacity,
      .columns = static_cast<int>(columns)};
  codes.scales = array<unsigned char>("sfb", sfb, scale_type(sfb), {codes.scale_index(experts, 0, 0)});
  return codes;
}

Padding Call::padding(const Tensor& counts, const Tensor& b_act) const {
  const int experts = checked_size("b_act", b_act, 3, 0);
  const Padding padding = {flat<int>("expert_num_tokens", counts, runtime::kInt32, experts), experts,
                           checked_size("b_act", b_act, 3, 1)};
  check_values("expert_num_tokens", counts, 0, padding.capacity);
  return padding;
}

ExpertNumbers Call::global_scales(const Tensor& gscale, int experts) const {
  const bool shared = element_count(gscale) == 1;
  require(shared || element_count(gscale) == experts, "gscale has shape ", shape(gscale),
          ", but must be [1] or [", experts, "]");
  return {flat<float>("gscale", gscale, kFloat32, element_count(gscale)), shared ? 0 : 1};
}

void Call::check_values(std::string_view name, const Tensor& tensor, std::int64_t low, std::int64_t high,
                        const std::function<bool(int)>& is_read) const {
  if (!runtime::debug_can_read(device, stream)) return;
  const runtime::HostTensor host(tensor, stream);
  const Indices values = indices(host.tensor(), 0);
  for (int at = 0; at < element_count(tensor); ++at) {
    const std::int64_t value = values.unchecked(at);
    require((value >= low && value <= high) || (is_read && !is_read(at)), name, "[", at, "] is ", value,
            ", but must be from ", low, " to ", high);
  }
}

}  // namespace tilesieve::moe::padded
