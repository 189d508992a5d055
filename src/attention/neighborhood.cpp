// The public entry points of neighborhood attention.
#include "tilesieve/neighborhood.h"

#include "attention/checks.h"
#include "attention/dispatch.h"
#include "attention/neighborhood_checks.h"

namespace tilesieve {
namespace {

using attention::Access;
using Target = attention::WindowProduct::Target;

attention::BackwardCall checked_backward(const NeighborhoodInputs& inputs, const AttentionOutputs& outputs,
                                         const NeighborhoodGradients& gradients) {
  const attention::Problem problem = differentiable(attention::checked_problem(inputs));
  return {problem, checked_results(problem, outputs, Access::kRead),
          checked_gradients(problem, inputs, gradients)};
}

}  // namespace

std::size_t neighborhood_forward_workspace(const NeighborhoodInputs& inputs) {
  return attention::ForwardCall{attention::checked_problem(inputs)}.workspace_bytes();
}

void neighborhood_forward(const NeighborhoodInputs& inputs, const AttentionOutputs& outputs,
                          Workspace workspace, Stream stream) {
  const attention::ForwardCall call = {attention::checked_problem(inputs)};
  call.run(checked_results(call.problem, outputs, Access::kWrite), workspace, stream);
}

std::size_t neighborhood_backward_workspace(const NeighborhoodInputs& inputs, const AttentionOutputs& outputs,
                                            const NeighborhoodGradients& gradients) {
  return checked_backward(inputs, outputs, gradients).workspace_bytes();
}

void neighborhood_backward(const NeighborhoodInputs& inputs, const AttentionOutputs& outputs,
                           const NeighborhoodGradients& gradients, Workspace workspace, Stream stream) {
  checked_backward(inputs, outputs, gradients).run(workspace, stream);
}

std::int64_t neighborhood_window_keys(GridAxes axes) { return attention::checked_grid(axes).window_keys(); }

void neighborhood_scores(GridAxes axes, const Tensor& q, const Tensor& k, const Tensor& scores,
                         Stream stream) {
  multiply(checked_product(Target::kSlots, axes, {"q", q}, {"k", k}, {"scores", scores}), stream);
}

void neighborhood_sum(GridAxes axes, const Tensor& weights, const Tensor& v, const Tensor& out,
                      Stream stream) {
  multiply(checked_product(Target::kQueries, axes, {"out", out}, {"v", v}, {"weights", weights}), stream);
}

void neighborhood_transposed_sum(GridAxes axes, const Tensor& weights, const Tensor& q, const Tensor& out,
                                 Stream stream) {
  multiply(checked_product(Target::kKeys, axes, {"q", q}, {"out", out}, {"weights", weights}), stream);
}

}  // namespace tilesieve
