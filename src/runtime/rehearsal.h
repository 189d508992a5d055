// Runs the GPU back ends' host code with no GPU, to learn what it would do on one.
#pragma once

#include <vector>

#include "runtime/kernel.h"

namespace tilesieve::runtime {

// While one lives, every GPU of this thread is an imagined one. Nothing is compiled or launched, and no
// tensor is read or written.
class Rehearsal {
 public:
  // The GPU is the largest common one of that compute capability.
  explicit Rehearsal(int compute_capability);
  ~Rehearsal();
  Rehearsal(const Rehearsal&) = delete;
  Rehearsal& operator=(const Rehearsal&) = delete;

  const Device& device() const { return device_; }
  // Those that were asked for, each once, in order.
  const std::vector<KernelSpec>& kernels() const { return kernels_; }

  void note(KernelSpec spec);

 private:
  Device device_;
  std::vector<KernelSpec> kernels_;
  Rehearsal* outer_;
};

// This thread's, or null.
Rehearsal* rehearsal();

}  // namespace tilesieve::runtime
