// Exports for the norms. Each takes the norm's inputs, then the pass's own arguments.
#include "tilesieve/norm.h"

#include "ffi/common.h"

namespace tilesieve::ffi {
namespace {

using MaybeTensor = const Optional<TensorView>&;

Workspace workspace_beside(const Tensor& x, MaybeTensor buffer) {
  return buffer.has_value() ? workspace_on(x.device, "x's", buffer.value()) : Workspace{};
}

template <auto Function>
std::size_t workspace_bytes(TensorView x) {
  return Function(view(x));
}

void rms_forward(TensorView x, MaybeTensor weight, double eps, TensorView out) {
  rms_norm_forward({view(x), view(weight), eps}, std::nullopt, view(out), current_stream(x.device()));
}

void add_rms_forward(TensorView x, TensorView residual, MaybeTensor weight, double eps, TensorView out,
                     TensorView sum) {
  rms_norm_forward({view(x), view(weight), eps}, Residual{view(residual), view(sum)}, view(out),
                   current_stream(x.device()));
}

void rms_backward(TensorView x, MaybeTensor weight, double eps, TensorView d_out, MaybeTensor d_sum,
                  TensorView d_x, MaybeTensor d_weight, MaybeTensor workspace) {
  rms_norm_backward({view(x), view(weight), eps}, {view(d_out), view(d_sum), view(d_x), view(d_weight)},
                    workspace_beside(view(x), workspace), current_stream(x.device()));
}

// Gathers the leading arguments into the PolyNorm that Function takes.
template <auto Function>
struct WithPolyNorm;

template <class... Rest, void (*Function)(PolyNorm, Rest...)>
struct WithPolyNorm<Function> {
  static void call(TensorView x, MaybeTensor mul, TensorView weight, TensorView bias, MaybeTensor scores,
                   MaybeTensor offsets, MaybeTensor ids, MaybeTensor expert_map, std::int64_t first_expert,
                   double eps, const Optional<double>& clamp, Rest... rest) {
    PolyNorm norm = {.x = view(x),
                     .mul = view(mul),
                     .weight = view(weight),
                     .bias = view(bias),
                     .eps = eps,
                     .scores = view(scores)};
    if (clamp.has_value()) norm.clamp = clamp.value();
    if (offsets.has_value() || ids.has_value() || expert_map.has_value())
      norm.experts = ExpertRows{view(offsets), first_expert, view(ids), view(expert_map)};
    Function(norm, rest...);
  }
};

void poly_forward(PolyNorm norm, bool write_zeros, TensorView out) {
  if (norm.experts) norm.experts->write_zeros = write_zeros;
  poly_norm_forward(norm, view(out), current_stream(norm.x.device));
}

void poly_backward(PolyNorm norm, TensorView d_out, TensorView d_x, MaybeTensor d_mul, MaybeTensor d_weight,
                   MaybeTensor d_bias, MaybeTensor d_scores, MaybeTensor workspace) {
  poly_norm_backward(norm,
                     {view(d_out), view(d_x), view(d_mul), view(d_weight), view(d_bias), view(d_scores)},
                     workspace_beside(norm.x, workspace), current_stream(norm.x.device));
}

}  // namespace

TILESIEVE_EXPORT(rms_norm_forward, rms_forward)
TILESIEVE_EXPORT(add_rms_norm_forward, add_rms_forward)
TILESIEVE_EXPORT(rms_norm_backward_workspace, workspace_bytes<rms_norm_backward_workspace>)
TILESIEVE_EXPORT(rms_norm_backward, rms_backward)
TILESIEVE_EXPORT(poly_norm_forward, WithPolyNorm<poly_forward>::call)
TILESIEVE_EXPORT(poly_norm_backward_workspace, workspace_bytes<poly_norm_backward_workspace>)
TILESIEVE_EXPORT(poly_norm_backward, WithPolyNorm<poly_backward>::call)

}  // namespace tilesieve::ffi
