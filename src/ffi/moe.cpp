// Exports for sparse experts. Those of the layer take the same inputs, then their own arguments.
#include "moe/moe.h"

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/shape.h>

#include "ffi/common.h"
#include "moe/native.h"
#include "moe/parallel/operators.h"

namespace tilesieve::ffi {
namespace {

using tvm::ffi::Array;
using tvm::ffi::Shape;

Array<Shape> shapes(std::int64_t experts, std::int64_t rows, std::int64_t columns) {
  const auto [codes, positions, scales] = packed_shapes(experts, rows, columns);
  Array<Shape> all;
  for (const auto& sizes : {codes, positions, scales}) all.push_back(Shape(sizes.begin(), sizes.end()));
  return all;
}

// Python marks the native order by codes of int8, so that the mark goes wherever the tensor does.
PackedWeights packed(TensorView codes, TensorView positions, TensorView scales, std::int64_t rows,
                     std::int64_t columns) {
  PackedWeights weights = {view(codes), view(positions), view(scales), rows, columns};
  if (weights.codes.dtype.code == kDLInt && weights.codes.dtype.bits == 8) {
    weights.codes.dtype.code = kDLUInt;
    weights.order = WeightOrder::kNativeFp4;
  }
  return weights;
}

PackedWeights packed_like(TensorView values, TensorView codes, TensorView positions, TensorView scales) {
  const Tensor tensor = view(values);
  runtime::require(tensor.ndim == 3, "values has shape ", runtime::shape(tensor),
                   ", but must be [experts, rows, columns / 4]");
  return packed(codes, positions, scales, tensor.shape[1], 4 * tensor.shape[2]);
}

void pack(TensorView values, TensorView mask, TensorView scales, TensorView codes, TensorView positions,
          TensorView packed_scales) {
  pack_weights({view(values), view(mask), view(scales)}, packed_like(values, codes, positions, packed_scales),
               current_stream(values.device()));
}

void unpack(TensorView codes, TensorView positions, TensorView packed_scales, TensorView values,
            TensorView mask, TensorView scales) {
  unpack_weights(packed_like(values, codes, positions, packed_scales),
                 {view(values), view(mask), view(scales)}, current_stream(values.device()));
}

// Gathers the leading arguments into the Experts that Function takes, and the next three into its tokens.
template <auto Function>
struct WithLayer;

template <class Result, class Tokens, class... Rest,
          Result (*Function)(const Experts&, const Tokens&, Rest...)>
struct WithLayer<Function> {
  static Result call(TensorView gate_up_codes, TensorView gate_up_positions, TensorView gate_up_scales,
                     TensorView down_codes, TensorView down_positions, TensorView down_scales, int hidden,
                     int inner, TensorView gate_alphas, TensorView up_alphas, TensorView down_alphas,
                     const Optional<TensorView>& input_scales, const Optional<TensorView>& inner_scales,
                     bool situ, double beta, double linear_beta, std::int64_t first_expert,
                     std::int64_t total_experts, TensorView first, TensorView second, TensorView third,
                     Rest... rest) {
    using enum GatedActivation::Kind;
    Experts experts = {
        .gate_up = packed(gate_up_codes, gate_up_positions, gate_up_scales, 2 * std::int64_t{inner}, hidden),
        .down = packed(down_codes, down_positions, down_scales, hidden, inner),
        .gate_alphas = view(gate_alphas),
        .up_alphas = view(up_alphas),
        .down_alphas = view(down_alphas),
        .activation = {situ ? kSitu : kSilu, static_cast<float>(beta), static_cast<float>(linear_beta)},
        .first_expert = first_expert,
        .total_experts = total_experts};
    runtime::require(input_scales.has_value() == inner_scales.has_value(),
                     "input_scales and inner_scales must both be given, or both be None");
    if (input_scales.has_value())
      experts.quantized = {view(input_scales.value()), view(inner_scales.value())};
    return Function(experts, {view(first), view(second), view(third)}, rest...);
  }
};

template <auto Function, class Tokens = RoutedTokens>
void run(const Experts& experts, const Tokens& tokens, TensorView out, TensorView workspace) {
  const DLDevice device = experts.gate_up.codes.device;
  Function(experts, tokens, view(out), workspace_on(device, "the experts'", workspace),
           current_stream(device));
}

constexpr auto kServe = run<moe::parallel::serve, moe::parallel::Received>;

bool prefers_native_order(int ordinal) {
  return best_weight_order({kDLCUDA, ordinal}) == WeightOrder::kNativeFp4;
}

bool has_native_fp4(int ordinal) { return moe::native::has_instruction(runtime::device(ordinal)); }

bool native_fp4_passed(int ordinal) { return moe::native::has_passed(runtime::device(ordinal)); }

std::string record_native_fp4(int ordinal, bool passed) {
  return moe::native::record(runtime::device(ordinal), passed);
}

}  // namespace

TILESIEVE_EXPORT(moe_has_native_fp4, has_native_fp4)
TILESIEVE_EXPORT(moe_native_fp4_passed, native_fp4_passed)
TILESIEVE_EXPORT(moe_record_native_fp4, record_native_fp4)
TILESIEVE_EXPORT(moe_prefers_native_order, prefers_native_order)
TILESIEVE_EXPORT(moe_packed_shapes, shapes)
TILESIEVE_EXPORT(moe_pack, pack)
TILESIEVE_EXPORT(moe_unpack, unpack)
TILESIEVE_EXPORT(moe_workspace, WithLayer<experts_workspace>::call)
TILESIEVE_EXPORT(moe_forward, WithLayer<run<experts_forward>>::call)
TILESIEVE_EXPORT(moe_repeat_products, WithLayer<run<moe::repeat_products>>::call)
TILESIEVE_EXPORT(moe_parallel_serve_workspace, WithLayer<moe::parallel::serve_workspace>::call)
TILESIEVE_EXPORT(moe_parallel_serve, WithLayer<kServe>::call)

}  // namespace tilesieve::ffi
