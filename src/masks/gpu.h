// Runs the steps of preparation on a GPU, a launch each.
#pragma once

#include "masks/variants.h"

namespace tilesieve::masks {

class Gpu {
 public:
  Gpu(int ordinal, Stream stream) : device_(&runtime::device(ordinal)), stream_(stream) {}

  template <class Step>
  void run(const Step& step) const {
    const runtime::Launch launch = {
        .grid = {static_cast<unsigned>(step.blocks())}, .threads = Step::kThreads, .overlap_previous = true};
    runtime::kernel_for(kVariant<Step>, *device_).launch(launch, stream_, step);
  }

 private:
  const runtime::Device* device_;
  Stream stream_;
};

}  // namespace tilesieve::masks
