// A stand-in for the driver and NVRTC. It runs no kernel: it records calls, and enforces the rules that
// NVIDIA documents for them. "Device" memory is host memory.
#pragma once

#include <cuda.h>

#include <atomic>
#include <string>
#include <vector>

namespace fake_cuda {

// The ordinals of its GPUs.
inline constexpr int kHopper = 0;
inline constexpr int kAmpere = 1;
inline constexpr int kTuring = 2;
inline constexpr int kB200 = 3;
inline constexpr int kRtx5090 = 4;
inline constexpr int kRtx5080 = 5;

inline constexpr int kStaticSharedBytes = 1024;  // of every kernel, unless State says otherwise
inline constexpr int kClusterSms = 112;          // those that clusters can fill

struct Launch {
  std::string cubin;
  CUcontext context;
  CUlaunchConfig config;  // `attrs` is not valid; see `attributes`
  std::vector<CUlaunchAttribute> attributes;
  int first_parameter_word;
};

struct TensorMap {
  CUtensorMapDataType type;
  const void* base;
  std::vector<cuuint64_t> extents;
  std::vector<cuuint64_t> strides;
  std::vector<cuuint32_t> box;
  CUtensorMapSwizzle swizzle;
};

struct State {
  int nvrtc_major = 13;
  int nvrtc_minor = 0;
  int driver_version = 13000;
  int static_shared_bytes = kStaticSharedBytes;
  bool capturing = false;  // a graph, in the global mode
  void (*while_compiling)() = nullptr;

  std::atomic<int> compilations = 0;
  std::vector<Launch> launches;
  std::vector<TensorMap> tensor_maps;
};

State& state();
void reset();

}  // namespace fake_cuda
