// The CUDA driver's entry points. Private to the runtime.
#pragma once

#include <cuda.h>

#include <string_view>

#include "runtime/shared_library.h"

namespace tilesieve::runtime {

// cuda.h renames some functions (cuMemcpyDtoHAsync_v2), so names are expanded before they are quoted.
#define TILESIEVE_QUOTE(name) #name
// NOLINTBEGIN(bugprone-macro-parentheses): it declares a member
#define TILESIEVE_DRIVER_FUNCTION(name) \
  decltype(::name)* name = library.function<decltype(::name)>(TILESIEVE_QUOTE(name))
// NOLINTEND(bugprone-macro-parentheses)

struct Driver {
  SharedLibrary library{"libcuda.so.1", "an NVIDIA driver for CUDA 12 or later"};
  TILESIEVE_DRIVER_FUNCTION(cuCtxGetCurrent);
  TILESIEVE_DRIVER_FUNCTION(cuCtxSetCurrent);
  TILESIEVE_DRIVER_FUNCTION(cuDeviceGet);
  TILESIEVE_DRIVER_FUNCTION(cuDeviceGetAttribute);
  TILESIEVE_DRIVER_FUNCTION(cuDeviceGetName);
  TILESIEVE_DRIVER_FUNCTION(cuDevicePrimaryCtxRetain);
  TILESIEVE_DRIVER_FUNCTION(cuDriverGetVersion);
  TILESIEVE_DRIVER_FUNCTION(cuFuncGetAttribute);
  TILESIEVE_DRIVER_FUNCTION(cuFuncSetAttribute);
  TILESIEVE_DRIVER_FUNCTION(cuGetErrorString);
  TILESIEVE_DRIVER_FUNCTION(cuInit);
  TILESIEVE_DRIVER_FUNCTION(cuLaunchKernelEx);
  TILESIEVE_DRIVER_FUNCTION(cuMemcpyDtoHAsync);
  TILESIEVE_DRIVER_FUNCTION(cuMemsetD32Async);
  TILESIEVE_DRIVER_FUNCTION(cuMemsetD8Async);
  TILESIEVE_DRIVER_FUNCTION(cuModuleGetFunction);
  TILESIEVE_DRIVER_FUNCTION(cuModuleLoadData);
  TILESIEVE_DRIVER_FUNCTION(cuOccupancyMaxActiveClusters);
  TILESIEVE_DRIVER_FUNCTION(cuStreamIsCapturing);
  TILESIEVE_DRIVER_FUNCTION(cuStreamSynchronize);
  TILESIEVE_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  TILESIEVE_DRIVER_FUNCTION(cuThreadExchangeStreamCaptureMode);
};

#undef TILESIEVE_DRIVER_FUNCTION
#undef TILESIEVE_QUOTE

const Driver& driver();

// Throws std::runtime_error, saying "cannot <action>: <the driver's reason>".
[[noreturn]] void driver_failed(CUresult result, std::string_view action);

inline void check_driver(CUresult result, std::string_view action) {
  if (result != CUDA_SUCCESS) driver_failed(result, action);
}

// While a graph is being captured, the driver refuses calls that may synchronise, even on other threads.
// Set-up that touches no stream is safe, and this tells the driver so for the calling thread.
class RelaxedCapture {
 public:
  RelaxedCapture() { check_driver(exchange_(&mode_), "relax the graph capture mode"); }
  ~RelaxedCapture() { exchange_(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  decltype(Driver::cuThreadExchangeStreamCaptureMode) exchange_ = driver().cuThreadExchangeStreamCaptureMode;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace tilesieve::runtime
