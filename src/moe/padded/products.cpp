// The operators that multiply.
#include "moe/cpu.h"
#include "moe/gpu.h"
#include "moe/padded/operators.h"
#include "runtime/check.h"

namespace tilesieve::moe::padded {
namespace {

using runtime::require;
using runtime::shape;

struct OrderedWeights {
  PackedMatrix matrix;
  WeightOrder order;
};

OrderedWeights checked_weights(const Call& call, const Tensor& a_comp, const Tensor& e_meta,
                               const Tensor& sfa, std::int64_t features, std::int64_t k) {
  const int experts = checked_size("a_comp", a_comp, 3, 0);
  const bool possible =
      std::min(features, k) > 0 && std::max(features, k) <= kMaxWidth && k % kBlockColumns == 0;
  PackedShapes shapes = possible ? packed_shapes(experts, features, k) : PackedShapes{};
  const auto sfa_fits = [&](bool native) {
    return possible && runtime::has_shape(sfa, {sfa_bytes(experts, features, k, native)});
  };
  const bool native = sfa_fits(true);
  require(sfa_fits(native) && shape(a_comp) == runtime::Shape{shapes.codes} &&
              shape(e_meta) == runtime::Shape{shapes.positions},
          "features is ", features, " and k is ", k, ", but a_comp ", shape(a_comp), ", e_meta ",
          shape(e_meta), " and sfa ", shape(sfa), " are not what compress returns for those sizes");
  const auto bytes = [&](std::string_view name, const Tensor& tensor) {
    return call.flat<const void>(name, tensor, kUint8, runtime::element_count(tensor));
  };
  const PackedMatrix matrix = {.codes = static_cast<const Codes*>(bytes("a_comp", a_comp)),
                               .positions = static_cast<const Positions*>(bytes("e_meta", e_meta)),
                               .scales = static_cast<const Scales*>(bytes("sfa", sfa)),
                               .panels = ceil_div(static_cast<int>(features), kPanelRows),
                               .steps = ceil_div(static_cast<int>(k), kStepColumns)};
  return {matrix, native ? WeightOrder::kNativeFp4 : WeightOrder::kGeneral};
}

// All but the result.
PaddedProduct checked_product(const Call& call, const Tensor& a_comp, const Tensor& e_meta, const Tensor& sfa,
                              const Tensor& b_act, const Tensor& sfb, const Tensor& alphas,
                              const Tensor& counts, std::int64_t features, std::int64_t k, int row_multiple) {
  const auto [weights, order] = checked_weights(call, a_comp, e_meta, sfa, features, k);
  check_order(order, call.device);
  require(features % row_multiple == 0, "features is ", features, ", but must be a multiple of ",
          row_multiple);
  const int experts = checked_size("b_act", b_act, 3, 0);
  require(experts == a_comp.shape[0], "b_act has shape ", shape(b_act), ", but a_comp has ", a_comp.shape[0],
          " experts");
  return {.device = call.device,
          .padding = call.padding(counts, b_act),
          .weights = weights,
          .order = order,
          .rows = static_cast<int>(features),
          .tokens = call.codes("k", k, b_act, sfb),
          .alphas = {call.flat<float>("alphas", alphas, kFloat32, experts), 1}};
}

std::size_t run(const PaddedProduct& product, const Call& call, const MaybeTensor& workspace) {
  if (product.padding.capacity == 0) return 0;
  const std::size_t bytes =
      on_cpu(call.device) ? cpu::workspace_bytes(product) : gpu::workspace_bytes(product);
  if (!workspace) return bytes;
  if (on_cpu(call.device)) {
    cpu::multiply(product, call.workspace(*workspace, bytes));
  } else {
    gpu::multiply(product, call.workspace(*workspace, bytes), call.stream);
  }
  return bytes;
}

}  // namespace

std::int64_t sfa_bytes(std::int64_t experts, std::int64_t features, std::int64_t k, bool native) {
  const std::int64_t tail =
      ((native ? kPanelRows : 0) + features % kPanelRows) * kStepBlocks + k / kBlockColumns % kStepBlocks;
  const auto [first, second, third] = packed_shapes(experts, features, k).scales;
  return first * second * third + tail;
}

std::size_t multiply(const Call& call, const Tensor& a_comp, const Tensor& e_meta, const Tensor& sfa,
                     const Tensor& b_act, const Tensor& sfb, const Tensor& alphas, const Tensor& counts,
                     std::int64_t features, std::int64_t k, const Tensor& out, const MaybeTensor& workspace) {
  PaddedProduct product =
      checked_product(call, a_comp, e_meta, sfa, b_act, sfb, alphas, counts, features, k, kOctetColumns);
  const Padding& padding = product.padding;
  product.out =
      call.array<BFloat16Bits>("out", out, kBFloat16, {padding.experts, padding.capacity, features});
  return run(product, call, workspace);
}

std::size_t multiply_gated(const Call& call, const Tensor& a_comp, const Tensor& e_meta, const Tensor& sfa,
                           const Tensor& b_act, const Tensor& sfb, const Tensor& alphas, const Tensor& counts,
                           const Tensor& gscale, std::int64_t features, std::int64_t k,
                           const GatedActivation& activation, const Tensor& out_codes,
                           const Tensor& out_scales, const MaybeTensor& workspace) {
  PaddedProduct product =
      checked_product(call, a_comp, e_meta, sfa, b_act, sfb, alphas, counts, features, k, kBandRows);
  const Padding& padding = product.padding;
  call.array<void>("the result", out_codes, kUint8, {padding.experts, padding.capacity, features / 4});
  product.gated = {.activation = checked_activation(activation),
                   .scales = call.global_scales(gscale, padding.experts),
                   .out = call.codes("features", features / 2, out_codes, out_scales)};
  return run(product, call, workspace);
}

}  // namespace tilesieve::moe::padded
