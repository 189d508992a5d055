// The vocabulary that every operator family shares.
#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>

namespace [[gnu::visibility("default")]] tilesieve {

// An argument breaks an operator's contract. Thrown before anything is launched or written.
struct InvalidArgument : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// The request is well formed, but no back end serves it on this device.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A borrowed view. Strides count elements; null strides mean row-major.
using Tensor = DLTensor;

// A CUstream or cudaStream_t of the tensors' device. Ignored on the CPU.
using Stream = void*;

// Uninitialised scratch memory on the tensors' device, aligned to 16 bytes, that one call may overwrite.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

}  // namespace tilesieve
