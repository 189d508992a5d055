#include "attention/dispatch.h"

#include "attention/cpu.h"
#include "attention/gpu.h"
#include "runtime/workspace.h"

namespace tilesieve::attention {
namespace {

bool is_cpu(DLDevice device) { return device.device_type == kDLCPU; }

}  // namespace

std::size_t ForwardCall::workspace_bytes() const {
  return is_cpu(problem.device) ? cpu::forward_workspace(problem) : gpu::forward_workspace(problem);
}

void ForwardCall::run(const Results& results, Workspace workspace, Stream stream) const {
  runtime::check_workspace(workspace, workspace_bytes());
  if (is_cpu(problem.device)) {
    cpu::forward(problem, results, workspace);
  } else {
    gpu::forward(problem, results, workspace, stream);
  }
}

std::size_t BackwardCall::workspace_bytes() const {
  return is_cpu(problem.device) ? cpu::backward_workspace(problem)
                                : gpu::backward_workspace(problem, results, gradients);
}

void BackwardCall::run(Workspace workspace, Stream stream) const {
  runtime::check_workspace(workspace, workspace_bytes());
  if (is_cpu(problem.device)) {
    cpu::backward(problem, results, gradients, workspace);
  } else {
    gpu::backward(problem, results, gradients, workspace, stream);
  }
}

void multiply(const WindowProduct& product, Stream stream) {
  if (is_cpu(product.device)) {
    cpu::multiply(product);
  } else {
    gpu::multiply(product, stream);
  }
}

}  // namespace tilesieve::attention
