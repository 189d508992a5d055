#include "attention/dispatch.h"

#include <algorithm>
#include <limits>

#include "attention/cpu.h"
#include "attention/gpu.h"
#include "attention/hopper.h"
#include "attention/widening.h"
#include "runtime/workspace.h"

namespace tilesieve::attention {
namespace {

bool is_cpu(DLDevice device) { return device.device_type == kDLCPU; }

std::size_t forward_workspace(const Problem& problem) {
  return is_cpu(problem.device) ? cpu::forward_workspace(problem) : gpu::forward_workspace(problem);
}

void forward(const Problem& problem, const Results& results, Workspace workspace, Stream stream) {
  if (is_cpu(problem.device)) {
    cpu::forward(problem, results, workspace);
  } else {
    gpu::forward(problem, results, workspace, stream);
  }
}

// The back ends only raise the maxima, and never come to the tiles that a mask hides.
void clear_maxima(const Problem& problem, const BlockMaxima& maxima, Stream stream) {
  constexpr float kLowest = -std::numeric_limits<float>::infinity();
  const std::int64_t count =
      std::int64_t{problem.batch} * problem.heads * problem.query_length * maxima.blocks;
  if (count == 0) return;
  if (!is_cpu(problem.device)) {
    const runtime::ContextGuard context(runtime::device(problem.device.device_id));
    runtime::fill_async(static_cast<float*>(maxima.data), count, kLowest, stream);
  } else if (problem.element == ElementType::kFloat64) {
    std::fill_n(static_cast<double*>(maxima.data), count, kLowest);
  } else {
    std::fill_n(static_cast<float*>(maxima.data), count, kLowest);
  }
}

}  // namespace

bool needs_widening(const Problem& problem) {
  return problem.fp8 && (is_cpu(problem.device) || !hopper::serves(problem));
}

std::size_t ForwardCall::workspace_bytes() const {
  if (!needs_widening(problem)) return forward_workspace(problem);
  runtime::Carver carver;
  const Widening widening(problem, carver);
  carver.take<std::byte>(static_cast<std::int64_t>(forward_workspace(widening.problem())));
  return carver.bytes();
}

void ForwardCall::run(const Results& results, Workspace workspace, Stream stream) const {
  runtime::check_workspace(workspace, workspace_bytes());
  clear_maxima(problem, results.maxima, stream);
  if (!needs_widening(problem)) {
    forward(problem, results, workspace, stream);
    return;
  }

  runtime::Carver carver(workspace.data);
  const Widening widening(problem, carver);
  const std::size_t rest = forward_workspace(widening.problem());
  widening.run(stream);
  forward(widening.problem(), results, {carver.take<std::byte>(static_cast<std::int64_t>(rest)), rest},
          stream);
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
