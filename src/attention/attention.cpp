// The public entry points: check the call, then hand it to the device's back end.
#include "tilesieve/attention.h"

#include "attention/checks.h"
#include "attention/cpu.h"
#include "attention/gpu.h"
#include "runtime/workspace.h"

namespace tilesieve {
namespace {

using attention::Access;
using attention::Gradients;
using attention::Problem;
using attention::Results;
namespace cpu = attention::cpu;
namespace gpu = attention::gpu;

bool on_cpu(const Problem& problem) { return problem.device.device_type == kDLCPU; }

std::size_t forward_workspace(const Problem& problem) {
  return on_cpu(problem) ? cpu::forward_workspace(problem) : gpu::forward_workspace(problem);
}

struct BackwardCall {
  Problem problem;
  Results results;
  Gradients gradients;

  BackwardCall(const AttentionInputs& inputs, const AttentionOutputs& outputs,
               const AttentionGradients& given)
      : problem(attention::checked_problem(inputs)),
        results(attention::checked_results(problem, outputs, Access::kRead)),
        gradients(attention::checked_gradients(problem, inputs, given)) {}

  std::size_t workspace() const {
    return on_cpu(problem) ? cpu::backward_workspace(problem)
                           : gpu::backward_workspace(problem, results, gradients);
  }
};

}  // namespace

std::size_t attention_forward_workspace(const AttentionInputs& inputs) {
  return forward_workspace(attention::checked_problem(inputs));
}

void attention_forward(const AttentionInputs& inputs, const AttentionOutputs& outputs, Workspace workspace,
                       Stream stream) {
  const Problem problem = attention::checked_problem(inputs);
  const Results results = attention::checked_results(problem, outputs, Access::kWrite);
  runtime::check_workspace(workspace, forward_workspace(problem));
  if (on_cpu(problem)) {
    cpu::forward(problem, results, workspace);
  } else {
    gpu::forward(problem, results, workspace, stream);
  }
}

std::size_t attention_backward_workspace(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                                         const AttentionGradients& gradients) {
  return BackwardCall(inputs, outputs, gradients).workspace();
}

void attention_backward(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                        const AttentionGradients& gradients, Workspace workspace, Stream stream) {
  const BackwardCall call(inputs, outputs, gradients);
  runtime::check_workspace(workspace, call.workspace());
  if (on_cpu(call.problem)) {
    cpu::backward(call.problem, call.results, call.gradients, workspace);
  } else {
    gpu::backward(call.problem, call.results, call.gradients, workspace, stream);
  }
}

}  // namespace tilesieve
