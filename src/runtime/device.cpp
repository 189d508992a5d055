#include "runtime/device.h"

#include <array>
#include <bit>

#include "runtime/check.h"
#include "runtime/driver.h"
#include "runtime/memo.h"
#include "runtime/rehearsal.h"

namespace tilesieve::runtime {
namespace {

Device describe(int ordinal) {
  const Driver& cuda = driver();
  check_driver(cuda.cuInit(0), "initialise CUDA");
  CUdevice handle = 0;
  check_driver(cuda.cuDeviceGet(&handle, ordinal), concat("open cuda:", ordinal));
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    check_driver(cuda.cuDeviceGetAttribute(&value, which, handle), "query the GPU");
    return value;
  };
  std::array<char, 256> name{};
  check_driver(cuda.cuDeviceGetName(name.data(), name.size(), handle), "query the GPU's name");

  Device found{
      .ordinal = ordinal,
      .compute_capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
      .sm_count = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
      .l2_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
      .max_shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
      .name = name.data(),
      .context = nullptr,
  };
  require<Unsupported>(found.compute_capability >= kOldestComputeCapability, "cuda:", ordinal, " is a ",
                       found.name, " (sm_", found.compute_capability, "), but Tilesieve needs sm_",
                       kOldestComputeCapability, " or newer");
  check_driver(cuda.cuDevicePrimaryCtxRetain(&found.context, handle), "retain the GPU's context");
  return found;
}

}  // namespace

const Device& device(int ordinal) {
  if (const Rehearsal* imagining = rehearsal()) return imagining->device();
  static Memo<int, Device> devices;
  return devices.get(ordinal, [&] { return describe(ordinal); });
}

ContextGuard::ContextGuard(const Device& device) : bound_(device.context) {
  if (device.is_imagined()) return;
  check_driver(driver().cuCtxGetCurrent(&previous_), "query the current context");
  if (previous_ != bound_) check_driver(driver().cuCtxSetCurrent(bound_), "bind the GPU's context");
}

ContextGuard::~ContextGuard() {
  if (previous_ != bound_) driver().cuCtxSetCurrent(previous_);
}

void zero_async(void* pointer, std::size_t bytes, Stream stream) {
  if (bytes == 0 || rehearsal() != nullptr) return;
  check_driver(driver().cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(pointer), 0, bytes,
                                        static_cast<CUstream>(stream)),
               "zero device memory");
}

void fill_async(float* pointer, std::size_t count, float value, Stream stream) {
  if (count == 0 || rehearsal() != nullptr) return;
  check_driver(
      driver().cuMemsetD32Async(reinterpret_cast<CUdeviceptr>(pointer), std::bit_cast<unsigned>(value), count,
                                static_cast<CUstream>(stream)),
      "fill device memory");
}

bool is_capturing(Stream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  check_driver(driver().cuStreamIsCapturing(static_cast<CUstream>(stream), &status), "query the stream");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

void copy_to_host(void* destination, const void* source, std::size_t bytes, Stream stream) {
  require<Unsupported>(!is_capturing(stream),
                       "TILESIEVE_DEBUG reads values back from the GPU, which a CUDA graph cannot capture");
  if (bytes == 0) return;
  auto* const queue = static_cast<CUstream>(stream);
  check_driver(driver().cuMemcpyDtoHAsync(destination, reinterpret_cast<CUdeviceptr>(source), bytes, queue),
               "copy from the GPU");
  check_driver(driver().cuStreamSynchronize(queue), "wait for the stream");
}

}  // namespace tilesieve::runtime
