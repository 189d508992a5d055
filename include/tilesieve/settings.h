// What a C++ program may decide: where the GPU's compiler and sources are, and how many threads the CPU uses.
#pragma once

#include <filesystem>

#include "tilesieve/core.h"

namespace [[gnu::visibility("default")]] tilesieve {

// What GPU kernels are compiled with, on their first use. An empty path stands for its default.
// The CUDA toolkit is $CUDA_HOME, else $CUDA_PATH, else the first that has NVRTC of: the one whose nvcc is on
// the PATH, /usr/local/cuda, and /usr.
struct ToolchainPaths {
  // libnvrtc, with its builtins library beside it. By default $TILESIEVE_NVRTC, else the toolkit's.
  std::filesystem::path nvrtc;
  // The folder of cuda_runtime_api.h. By default $TILESIEVE_CUDA_INCLUDE, else the toolkit's.
  std::filesystem::path cuda_headers;
  // The folder of kernels/ and third_party/. By default tilesieve/, beside this library.
  std::filesystem::path sources;
};

// For the whole process, and for the kernels that it has not yet loaded. A wrong path is reported by the call
// that needs it, as std::runtime_error.
void set_toolchain_paths(const ToolchainPaths& paths);

// With the defaults filled in. One that cannot be found stays empty.
ToolchainPaths toolchain_paths();

// For calls made by this thread: at first, the number of CPUs that it may run on. The size of a workspace on
// the CPU depends on it, so ask for that afterwards, and on the same thread.
void set_cpu_threads(int count);
int cpu_threads();

}  // namespace tilesieve
