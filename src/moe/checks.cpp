#include "moe/checks.h"

#include <algorithm>
#include <cmath>

#include "moe/native.h"
#include "runtime/check.h"
#include "runtime/host_tensor.h"

namespace tilesieve::moe {
namespace {

using runtime::data;
using runtime::require;
using runtime::shape;
using runtime::size;
using runtime::stride;

// A name in two pieces, which are joined only in a message.
struct Name {
  std::string_view owner;
  std::string_view part;

  friend std::ostream& operator<<(std::ostream& out, const Name& name) {
    return out << name.owner << name.part;
  }
};

void check_place(const Name& name, const Tensor& tensor, DLDevice device, std::size_t alignment = 1) {
  require(tensor.device == device, name, " is on ", tensor.device, ", but must be on ", device,
          " with the other tensors");
  alignment = std::max<std::size_t>(alignment, tensor.dtype.bits / 8);
  require(runtime::element_count(tensor) == 0 || runtime::is_aligned(data(tensor), alignment), name,
          " starts at ", data(tensor), ", but must be aligned to ", alignment, " bytes");
}

void check_dense(const Name& name, const Tensor& tensor, DLDevice device, DLDataType type,
                 runtime::Shape sizes, std::size_t alignment) {
  require(tensor.dtype == type, name, " has dtype ", tensor.dtype, ", but must be ", type);
  require(shape(tensor) == sizes, name, " has shape ", shape(tensor), ", but must be ", sizes);
  require(runtime::is_contiguous(tensor), name, " must be contiguous");
  check_place(name, tensor, device, alignment);
}

ExpertNumbers checked_numbers(std::string_view name, const Tensor& tensor, DLDevice device, int experts) {
  check_array(name, tensor, device, kFloat32, {experts});
  return {data<float>(tensor), 1};
}

Routes no_routes(std::int64_t first_expert, std::int64_t experts) {
  require(experts >= 1 && experts <= kMaxExperts, "the number of local experts is ", experts,
          ", but must be from 1 to ", kMaxExperts);
  require(first_expert >= 0 && first_expert <= kIntMax - experts, "first_expert is ", first_expert,
          ", but must be from 0 to ", kIntMax - experts);
  return {.first_expert = static_cast<int>(first_expert), .experts = static_cast<int>(experts)};
}

int checked_total(const Experts& experts, const Routes& routes) {
  const std::int64_t total = experts.total_experts == 0 ? routes.experts : experts.total_experts;
  const std::int64_t end = std::int64_t{routes.first_expert} + routes.experts;
  require(total >= end && total <= kIntMax, "total_experts is ", experts.total_experts, ", but must be from ",
          end, " to ", kIntMax, " when ", routes.experts, " experts start at first_expert ",
          routes.first_expert);
  return static_cast<int>(total);
}

}  // namespace

DLDevice checked_device(std::string_view name, const Tensor& tensor) {
  require<Unsupported>(on_cpu(tensor.device) || tensor.device.device_type == kDLCUDA, name, " is on ",
                       tensor.device, ", but must be on the CPU or a CUDA GPU");
  return tensor.device;
}

void check_array(std::string_view name, const Tensor& tensor, DLDevice device, DLDataType type,
                 std::initializer_list<std::int64_t> sizes, std::size_t alignment) {
  check_dense({name}, tensor, device, type, {sizes}, alignment);
}

void check_matrix_size(std::string_view name, std::int64_t experts, std::int64_t rows, std::int64_t columns) {
  require(experts >= 1 && experts <= kMaxExperts, name, " has ", experts,
          " experts, but must have from 1 to ", kMaxExperts);
  require(rows >= 1 && rows <= kMaxWidth, name, " has ", rows, " rows, but must have from 1 to ", kMaxWidth);
  require(columns >= 1 && columns <= kMaxWidth && columns % kBlockColumns == 0, name, " has ", columns,
          " columns, but must have a positive multiple of ", kBlockColumns, ", at most ", kMaxWidth);
}

int checked_expert_count(std::string_view name, const PackedWeights& packed) {
  require(packed.codes.ndim == 3, name, ".codes has shape ", shape(packed.codes),
          ", but must have three axes, the first for the experts");
  check_matrix_size(name, size(packed.codes, 0), packed.rows, packed.columns);
  return static_cast<int>(size(packed.codes, 0));
}

PackedMatrix checked_matrix(std::string_view name, const PackedWeights& packed, DLDevice device,
                            std::int64_t experts) {
  check_matrix_size(name, experts, packed.rows, packed.columns);
  const PackedShapes shapes = packed_shapes(experts, packed.rows, packed.columns);
  check_dense({name, ".codes"}, packed.codes, device, kUint8, {shapes.codes}, kVectorAlignment);
  check_dense({name, ".positions"}, packed.positions, device, kUint8, {shapes.positions}, kVectorAlignment);
  check_dense({name, ".scales"}, packed.scales, device, kUint8, {shapes.scales}, kVectorAlignment);
  return {.codes = data<Codes>(packed.codes),
          .positions = data<Positions>(packed.positions),
          .scales = data<Scales>(packed.scales),
          .panels = ceil_div(static_cast<int>(packed.rows), kPanelRows),
          .steps = ceil_div(static_cast<int>(packed.columns), kStepColumns)};
}

void check_order(WeightOrder order, DLDevice device) {
  require<Unsupported>(order == WeightOrder::kGeneral ||
                           (!on_cpu(device) && native::multiplier(runtime::device(device.device_id))),
                       "the weights were packed for Blackwell's FP4 instructions, which ", device,
                       " lacks; pack them again for this device");
}

TokenMatrix checked_tokens(std::string_view name, const Tensor& x, DLDevice device, std::int64_t columns) {
  require(x.dtype == kBFloat16, name, " has dtype ", x.dtype, ", but must be bfloat16");
  require(x.ndim == 2 && size(x, 1) == columns, name, " has shape ", shape(x), ", but must be [tokens, ",
          columns, "]");
  check_place({name}, x, device);
  return {data<BFloat16Bits>(x), stride(x, 0), stride(x, 1)};
}

Routes checked_routes(const Tensor& ids, DLDevice device, std::int64_t first_expert, std::int64_t experts) {
  require(ids.dtype == runtime::kInt32 || ids.dtype == runtime::kInt64, "topk_ids has dtype ", ids.dtype,
          ", but must be int32 or int64");
  require(ids.ndim == 2, "topk_ids has shape ", shape(ids), ", but must be [tokens, top_k]");
  require(std::max(size(ids, 0), size(ids, 1)) <= kMaxRoutes && runtime::element_count(ids) <= kMaxRoutes,
          "topk_ids has shape ", shape(ids), ", but may hold at most ", kMaxRoutes, " routes");
  check_place({"topk_ids"}, ids, device);
  const Routes owned = no_routes(first_expert, experts);
  return {.ids = data(ids),
          .token_stride = stride(ids, 0),
          .choice_stride = stride(ids, 1),
          .wide_ids = ids.dtype == runtime::kInt64,
          .tokens = static_cast<int>(size(ids, 0)),
          .top_k = static_cast<int>(size(ids, 1)),
          .first_expert = owned.first_expert,
          .experts = owned.experts};
}

RouteWeights checked_route_weights(const Tensor& weights, DLDevice device, std::int64_t tokens,
                                   std::int64_t top_k) {
  require(weights.dtype == kFloat32 || weights.dtype == kBFloat16, "topk_weights has dtype ", weights.dtype,
          ", but must be float32 or bfloat16");
  require(runtime::has_shape(weights, {tokens, top_k}), "topk_weights has shape ", shape(weights),
          ", but must be [", tokens, ", ", top_k, "], one for each route");
  check_place({"topk_weights"}, weights, device);
  return {data(weights), stride(weights, 0), stride(weights, 1), weights.dtype == kFloat32};
}

Activation checked_activation(const GatedActivation& activation) {
  const auto [kind, beta, linear_beta] = activation;
  if (kind == GatedActivation::Kind::kSilu) return {.situ = false, .beta = 1, .linear_beta = 0};
  // Both are also divisors.
  require(beta > 0 && std::isnormal(beta), "beta is ", beta, ", but must be positive and finite in float32");
  require(linear_beta <= 0 || std::isnormal(linear_beta), "linear_beta is ", linear_beta,
          ", but must be finite in float32");
  return {.situ = true, .beta = beta, .linear_beta = linear_beta};
}

void check_a_row_for_each_token(const Tensor& ids, const Tensor& x) {
  require(size(ids, 0) == size(x, 0), "topk_ids has shape ", shape(ids), ", but must be [", size(x, 0),
          ", top_k], a row for each token of x");
}

Layer checked_experts(const Experts& experts) {
  const PackedWeights& gate_up = experts.gate_up;
  const PackedWeights& down = experts.down;
  const DLDevice device = checked_device("gate_up.codes", gate_up.codes);
  const int count = checked_expert_count("gate_up", gate_up);
  require(down.rows == gate_up.columns && gate_up.rows % 2 == 0 && down.columns == gate_up.rows / 2,
          "gate_up is [", gate_up.rows, ", ", gate_up.columns, "] and down is [", down.rows, ", ",
          down.columns, "], but they must be [2 * inner, hidden] and [hidden, inner]");
  require(gate_up.order == down.order, "gate_up and down must be packed in the same order");
  require(gate_up.order == WeightOrder::kGeneral || experts.quantized,
          "weights in the order kNativeFp4 need quantised activations");
  check_order(gate_up.order, device);

  Layer layer = {.device = device,
                 .hidden = static_cast<int>(down.rows),
                 .inner = static_cast<int>(down.columns),
                 .routes = no_routes(experts.first_expert, count),
                 .gate_up = checked_matrix("gate_up", gate_up, device, count),
                 .down = checked_matrix("down", down, device, count),
                 .order = gate_up.order,
                 .gate_alphas = checked_numbers("gate_alphas", experts.gate_alphas, device, count),
                 .up_alphas = checked_numbers("up_alphas", experts.up_alphas, device, count),
                 .down_alphas = checked_numbers("down_alphas", experts.down_alphas, device, count),
                 .activation = checked_activation(experts.activation)};
  layer.total_experts = checked_total(experts, layer.routes);
  if (experts.quantized) {
    layer.input_scales = checked_numbers("input_scales", experts.quantized->input, device, count);
    layer.inner_scales = checked_numbers("inner_scales", experts.quantized->inner, device, count);
  }
  return layer;
}

Layer checked_layer(const Experts& experts, const RoutedTokens& tokens) {
  Layer layer = checked_experts(experts);
  layer.x = checked_tokens("x", tokens.x, layer.device, layer.hidden);
  layer.routes = checked_routes(tokens.ids, layer.device, experts.first_expert, layer.routes.experts);
  check_a_row_for_each_token(tokens.ids, tokens.x);
  layer.route_weights =
      checked_route_weights(tokens.weights, layer.device, layer.routes.tokens, layer.routes.top_k);
  return layer;
}

void check_ids(const Routes& routes, int total_experts, const Tensor& ids, Stream stream) {
  const runtime::HostTensor host(ids, stream);
  for (int token = 0; token < routes.tokens; ++token) {
    for (int choice = 0; choice < routes.top_k; ++choice) {
      const int64_t at = token * routes.token_stride + choice * routes.choice_stride;
      const int64_t id = routes.wide_ids ? data<int64_t>(host.tensor())[at] : data<int>(host.tensor())[at];
      require(id >= -1 && id < total_experts, "topk_ids[", token, ", ", choice, "] is ", id,
              ", but must be from 0 to ", total_experts - 1, ", or -1 for no expert");
    }
  }
}

}  // namespace tilesieve::moe
