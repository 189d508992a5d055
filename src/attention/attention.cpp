// The public entry points of masked attention.
#include "tilesieve/attention.h"

#include "attention/checks.h"
#include "attention/dispatch.h"

namespace tilesieve {
namespace {

using attention::Access;

attention::BackwardCall checked_backward(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                                         const AttentionGradients& gradients) {
  const attention::Problem problem = differentiable(attention::checked_problem(inputs));
  return {problem, checked_results(problem, outputs, Access::kRead), checked_gradients(problem, gradients)};
}

}  // namespace

std::size_t attention_forward_workspace(const AttentionInputs& inputs) {
  return attention::ForwardCall{attention::checked_problem(inputs)}.workspace_bytes();
}

void attention_forward(const AttentionInputs& inputs, const AttentionOutputs& outputs, Workspace workspace,
                       Stream stream) {
  const attention::ForwardCall call = {attention::checked_problem(inputs)};
  call.run(checked_results(call.problem, outputs, Access::kWrite), workspace, stream);
}

std::size_t attention_backward_workspace(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                                         const AttentionGradients& gradients) {
  return checked_backward(inputs, outputs, gradients).workspace_bytes();
}

void attention_backward(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                        const AttentionGradients& gradients, Workspace workspace, Stream stream) {
  checked_backward(inputs, outputs, gradients).run(workspace, stream);
}

}  // namespace tilesieve
