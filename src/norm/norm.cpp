// The norms' entry points: check the call, then hand it to the device's back end.
#include "tilesieve/norm.h"

#include "norm/checks.h"
#include "norm/cpu.h"
#include "norm/gpu.h"
#include "runtime/host_tensor.h"
#include "runtime/workspace.h"

namespace tilesieve {
namespace {

using norm::Pass;
using norm::Problem;

std::size_t workspace_bytes(Pass pass, const norm::Extent& extent) {
  return extent.device.device_type == kDLCPU ? norm::cpu::workspace_bytes(pass, extent)
                                             : norm::gpu::workspace_bytes(pass, extent);
}

void run(const Problem& problem, Workspace workspace, Stream stream) {
  const auto& [device, op, params, d_weight, d_bias] = problem;
  if (d_weight != nullptr)
    runtime::check_workspace(workspace,
                             workspace_bytes(op.pass, {device, op.element, params.rows, params.width}));
  if (device.device_type == kDLCPU) {
    norm::cpu::run(problem, workspace);
  } else {
    norm::gpu::run(problem, workspace, stream);
  }
}

}  // namespace

void rms_norm_forward(const RmsNorm& norm, const std::optional<Residual>& residual, const Tensor& out,
                      Stream stream) {
  run(norm::checked(norm, residual, out), {}, stream);
}

std::size_t rms_norm_backward_workspace(const Tensor& x) {
  return workspace_bytes(Pass::kRmsBackward, norm::checked_extent(x));
}

void rms_norm_backward(const RmsNorm& norm, const RmsNormGradients& gradients, Workspace workspace,
                       Stream stream) {
  run(norm::checked(norm, gradients), workspace, stream);
}

void poly_norm_forward(const PolyNorm& norm, const Tensor& out, Stream stream) {
  const Problem problem = norm::checked(norm, out);
  if (norm.experts && runtime::debug_can_read(problem.device, stream))
    norm::check_routing_values(problem, *norm.experts, stream);
  run(problem, {}, stream);
}

std::size_t poly_norm_backward_workspace(const Tensor& x) {
  return workspace_bytes(Pass::kPolyBackward, norm::checked_extent(x));
}

void poly_norm_backward(const PolyNorm& norm, const PolyNormGradients& gradients, Workspace workspace,
                        Stream stream) {
  run(norm::checked(norm, gradients), workspace, stream);
}

}  // namespace tilesieve
