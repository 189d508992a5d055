#include "attention/gpu.h"

#include "attention/decode/gpu.h"
#include "attention/hopper.h"
#include "attention/warp.h"

namespace tilesieve::attention::gpu {

std::size_t forward_workspace(const Problem& problem) {
  if (decode::suits(problem)) return decode::gpu_workspace(decode::Call::of(problem));
  return hopper::serves(problem) ? hopper::forward_workspace(problem) : 0;
}

void forward(const Problem& problem, const Results& results, Workspace workspace, Stream stream) {
  if (decode::suits(problem)) {
    decode::run_on_gpu(decode::Call::of(problem), results, workspace, stream);
  } else if (hopper::serves(problem)) {
    hopper::forward(problem, results, workspace, stream);
  } else {
    warp::forward(problem, results, stream);
  }
}

std::size_t backward_workspace(const Problem& problem, const Results& results, const Gradients& gradients) {
  return hopper::serves(problem, gradients) ? hopper::backward_workspace(problem, results, gradients)
                                            : warp::backward_workspace(problem, gradients);
}

void backward(const Problem& problem, const Results& results, const Gradients& gradients, Workspace workspace,
              Stream stream) {
  const auto differentiate = hopper::serves(problem, gradients) ? hopper::backward : warp::backward;
  differentiate(problem, results, gradients, workspace, stream);
}

void multiply(const WindowProduct& product, Stream stream) { warp::multiply(product, stream); }

}  // namespace tilesieve::attention::gpu
