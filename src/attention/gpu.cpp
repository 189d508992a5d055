#include "attention/gpu.h"

#include "attention/hopper.h"
#include "runtime/check.h"

namespace tilesieve::attention::gpu {
namespace {

const Problem& served(const Problem& problem) {
  runtime::require<Unsupported>(problem.mask_kind != MaskKind::kNeighborhood,
                                "neighborhood attention has no GPU back end");
  return problem;
}

}  // namespace

std::size_t forward_workspace(const Problem& problem) { return hopper::forward_workspace(served(problem)); }

void forward(const Problem& problem, const Results& results, Workspace workspace, Stream stream) {
  hopper::forward(served(problem), results, workspace, stream);
}

std::size_t backward_workspace(const Problem& problem, const Results& results, const Gradients& gradients) {
  return hopper::backward_workspace(served(problem), results, gradients);
}

void backward(const Problem& problem, const Results& results, const Gradients& gradients, Workspace workspace,
              Stream stream) {
  hopper::backward(served(problem), results, gradients, workspace, stream);
}

void multiply(const WindowProduct& /*product*/, Stream /*stream*/) {
  throw Unsupported("the unfused neighborhood operators have no GPU back end");
}

}  // namespace tilesieve::attention::gpu
