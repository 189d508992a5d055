#include "runtime/kernel.h"

#include <array>
#include <iostream>
#include <mutex>

#include "runtime/check.h"
#include "runtime/compiler.h"
#include "runtime/driver.h"
#include "runtime/rehearsal.h"

namespace tilesieve::runtime {
namespace {

void warn_of_unusable_cache(const std::string& reason) {
  static std::once_flag once;
  std::call_once(once, [&] {
    std::cerr << concat("tilesieve: warning: ", reason,
                        "; until then each process compiles its own kernels\n");
  });
}

CUmodule load_module(const KernelSpec& spec, const Binary& binary) {
  CUmodule loaded = nullptr;
  const CUresult result = driver().cuModuleLoadData(&loaded, binary.cubin.data());
  if (result != CUDA_SUCCESS) {
    // The usual cause is an NVRTC of a newer major version than the driver.
    int version = 0;
    driver().cuDriverGetVersion(&version);
    driver_failed(result, concat("load ", spec.name, ", compiled by ", toolchain().nvrtc.string(),
                                 ", into a driver for CUDA ", version / 1000, '.', version % 1000 / 10));
  }
  return loaded;
}

// The driver's form of a Launch, which points to itself.
struct LaunchConfig : CUlaunchConfig {
  LaunchConfig(const Launch& launch, const Device& device, Stream stream)
      : CUlaunchConfig{.gridDimX = launch.grid.x,
                       .gridDimY = launch.grid.y,
                       .gridDimZ = launch.grid.z,
                       .blockDimX = launch.threads,
                       .blockDimY = 1,
                       .blockDimZ = 1,
                       .sharedMemBytes = launch.shared_bytes,
                       .hStream = static_cast<CUstream>(stream)} {
    attrs = attributes.data();
    if (launch.cluster > 1) {
      CUlaunchAttribute& cluster = attributes[numAttrs++];
      cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      cluster.value.clusterDim = {launch.cluster, 1, 1};
    }
    if (launch.overlap_previous && device.compute_capability >= 90) {
      CUlaunchAttribute& overlap = attributes[numAttrs++];
      overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
      overlap.value.programmaticStreamSerializationAllowed = 1;
    }
  }
  LaunchConfig(const LaunchConfig&) = delete;
  LaunchConfig& operator=(const LaunchConfig&) = delete;

  std::array<CUlaunchAttribute, 2> attributes{};
};

}  // namespace

Kernel::Kernel(const KernelSpec& spec, const Device& device) : name_(spec.name), device_(&device) {
  const Compilation compilation = compile(spec, device.compute_capability);
  if (compilation.cache_error) warn_of_unusable_cache(*compilation.cache_error);

  const Driver& cuda = driver();
  const ContextGuard context(device);
  const RelaxedCapture relaxed;
  const std::string action = "set up " + name_;
  const Binary& binary = compilation.binary;
  check_driver(cuda.cuModuleGetFunction(&function_, load_module(spec, binary), binary.symbol.c_str()),
               action);

  // Raising the limit reserves nothing: each launch takes what it asks for.
  int static_bytes = 0;
  check_driver(cuda.cuFuncGetAttribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function_),
               action);
  check_driver(cuda.cuFuncSetAttribute(function_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                       device.max_shared_bytes - static_bytes),
               action);
}

const Kernel& Kernel::rehearsed(KernelSpec spec) {
  static const Kernel inert;
  rehearsal()->note(std::move(spec));
  return inert;
}

int Kernel::resident_clusters(Launch launch) const {
  if (function_ == nullptr) return 1;
  static Memo<std::tuple<CUfunction, unsigned, unsigned, unsigned>, int> answers;
  return answers.get({function_, launch.threads, launch.shared_bytes, launch.cluster}, [&] {
    launch.grid = {launch.cluster};
    launch.overlap_previous = false;
    const LaunchConfig config(launch, *device_, nullptr);
    const ContextGuard context(*device_);
    const RelaxedCapture relaxed;
    int count = 0;
    check_driver(driver().cuOccupancyMaxActiveClusters(&count, function_, &config), "plan " + name_);
    return count;
  });
}

void Kernel::launch_bytes(const Launch& launch, Stream stream, const void* params) const {
  const auto [x, y, z] = launch.grid;
  if (function_ == nullptr || x == 0 || y == 0 || z == 0) return;

  const LaunchConfig config(launch, *device_, stream);
  std::array arguments{const_cast<void*>(params)};

  const ContextGuard context(*device_);
  const CUresult result = driver().cuLaunchKernelEx(&config, function_, arguments.data(), nullptr);
  if (result != CUDA_SUCCESS) {
    driver_failed(result,
                  concat("launch ", name_, " with ", x, " x ", y, " x ", z, " blocks of ", launch.threads,
                         " threads and ", launch.shared_bytes, " bytes of shared memory"));
  }
}

}  // namespace tilesieve::runtime
