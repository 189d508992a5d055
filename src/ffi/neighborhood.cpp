// Exports for neighborhood attention. `axes` has five numbers for each axis, in the order of GridAxis.
#include "tilesieve/neighborhood.h"

#include <tvm/ffi/container/array.h>

#include <vector>

#include "ffi/attention.h"
#include "ffi/explanation.h"

namespace tilesieve::ffi {
namespace {

using Numbers = tvm::ffi::Array<std::int64_t>;

std::vector<GridAxis> axes_of(const Numbers& numbers) {
  constexpr int kFields = 5;
  runtime::require(numbers.size() % kFields == 0, "axes has ", numbers.size(), " numbers, but must have ",
                   kFields, " for each axis");
  std::vector<GridAxis> axes;
  for (std::int64_t at = 0; at < std::ssize(numbers); at += kFields) {
    axes.push_back({numbers[at], numbers[at + 1], numbers[at + 2], numbers[at + 3], numbers[at + 4] != 0});
  }
  return axes;
}

// Gathers the leading arguments into the NeighborhoodInputs that Function takes.
template <auto Function>
struct WithInputs;

template <class Result, class... Rest, Result (*Function)(const NeighborhoodInputs&, Rest...)>
struct WithInputs<Function> {
  static Result call(TensorView q, TensorView k, TensorView v, const OptionalTensor& bias,
                     const OptionalTensor& extra_k, const OptionalTensor& extra_v,
                     const OptionalTensor& key_mask, const OptionalTensor& extra_mask,
                     const OptionalTensor& q_descale, const OptionalTensor& k_descale,
                     const OptionalTensor& v_descale, const Numbers& axes, const Optional<double>& scale,
                     Rest... rest) {
    return Function({.q = view(q),
                     .k = view(k),
                     .v = view(v),
                     .axes = axes_of(axes),
                     .scale = value_of(scale),
                     .bias = view(bias),
                     .key_mask = view(key_mask),
                     .extra_k = view(extra_k),
                     .extra_v = view(extra_v),
                     .extra_mask = view(extra_mask),
                     .descale = {view(q_descale), view(k_descale), view(v_descale)}},
                    rest...);
  }
};

// And the next ones into the outputs and the gradients.
template <auto Function>
struct WithGradients;

template <class Result, class... Rest,
          Result (*Function)(const NeighborhoodInputs&, const AttentionOutputs&, const NeighborhoodGradients&,
                             Rest...)>
struct WithGradients<Function> {
  static Result call(const NeighborhoodInputs& inputs, TensorView out, TensorView lse, TensorView d_out,
                     const OptionalTensor& d_lse, TensorView d_q, TensorView d_k, TensorView d_v,
                     const OptionalTensor& d_bias, const OptionalTensor& d_extra_k,
                     const OptionalTensor& d_extra_v, bool deterministic, Rest... rest) {
    return Function(inputs, {view(out), view(lse)},
                    {view(d_out), view(d_lse), view(d_q), view(d_k), view(d_v), view(d_bias), view(d_extra_k),
                     view(d_extra_v), deterministic},
                    rest...);
  }
};

void forward(const NeighborhoodInputs& inputs, TensorView out, TensorView lse, TensorView workspace) {
  neighborhood_forward(inputs, {view(out), view(lse)}, workspace_beside(inputs.q, workspace),
                       current_stream(inputs.q.device));
}

void backward(const NeighborhoodInputs& inputs, const AttentionOutputs& outputs,
              const NeighborhoodGradients& gradients, TensorView workspace) {
  neighborhood_backward(inputs, outputs, gradients, workspace_beside(inputs.q, workspace),
                        current_stream(inputs.q.device));
}

std::int64_t window_keys(const Numbers& axes) { return neighborhood_window_keys(axes_of(axes)); }

template <auto Function>
void product(const Numbers& axes, TensorView first, TensorView second, TensorView result) {
  Function(axes_of(axes), view(first), view(second), view(result), current_stream(first.device()));
}

}  // namespace

TILESIEVE_EXPORT(neighborhood_forward_workspace, WithInputs<neighborhood_forward_workspace>::call)
TILESIEVE_EXPORT(neighborhood_forward, WithInputs<forward>::call)
TILESIEVE_EXPORT(neighborhood_backward_workspace,
                 WithInputs<WithGradients<neighborhood_backward_workspace>::call>::call)
TILESIEVE_EXPORT(neighborhood_backward, WithInputs<WithGradients<backward>::call>::call)
TILESIEVE_EXPORT(neighborhood_explain, WithInputs<explain<NeighborhoodInputs>>::call)
TILESIEVE_EXPORT(neighborhood_window_keys, window_keys)
TILESIEVE_EXPORT(neighborhood_scores, product<neighborhood_scores>)
TILESIEVE_EXPORT(neighborhood_sum, product<neighborhood_sum>)
TILESIEVE_EXPORT(neighborhood_transposed_sum, product<neighborhood_transposed_sum>)

}  // namespace tilesieve::ffi
