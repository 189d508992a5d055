#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <list>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>

#include "fake_cuda/fake_cuda.h"

struct CUctx_st {
  std::string_view name;
  int major;
  int minor;
  int max_shared_bytes;
};

struct CUfunc_st {
  std::string cubin;
  CUcontext context;
  unsigned max_dynamic_shared_bytes = 48 * 1024 - fake_cuda::kStaticSharedBytes;
};

struct CUmod_st {
  CUfunc_st function;
};

namespace {

std::array<CUctx_st, 6> gpus{{{"Fake H100", 9, 0, 232448},
                              {"Fake A100", 8, 0, 166912},
                              {"Fake T4", 7, 5, 65536},
                              {"Fake B200", 10, 0, 232448},
                              {"Fake RTX 5090", 12, 0, 101376},
                              {"Fake RTX 5080", 12, 0, 101376}}};
thread_local CUcontext current = nullptr;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUresult unless(bool fault, CUresult error) { return fault ? error : CUDA_SUCCESS; }

bool breaks_tensor_map_rules(const fake_cuda::TensorMap& map) {
  unsigned element_bytes = 2;
  if (map.type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32) element_bytes = 4;
  if (map.type == CU_TENSOR_MAP_DATA_TYPE_FLOAT64) element_bytes = 8;
  const unsigned row_bytes = map.box.front() * element_bytes;
  bool fault = reinterpret_cast<std::uintptr_t>(map.base) % 16 != 0 || row_bytes % 16 != 0 || row_bytes > 128;
  for (const cuuint64_t extent : map.extents) fault |= extent == 0 || extent > 1ULL << 32;
  for (const cuuint64_t stride : map.strides) fault |= stride % 16 != 0 || stride >= 1ULL << 40;
  for (const cuuint32_t box : map.box) fault |= box == 0 || box > 256;
  return fault;
}

}  // namespace

namespace fake_cuda {

State& state() {
  static State instance;
  return instance;
}

void reset() {
  std::destroy_at(&state());
  std::construct_at(&state());
}

}  // namespace fake_cuda

using fake_cuda::state;

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int* version) {
  *version = state().driver_version;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "refused by the fake driver";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return unless(ordinal < 0 || ordinal >= std::ssize(gpus), CUDA_ERROR_INVALID_DEVICE);
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  name[gpus.at(device).name.copy(name, length - 1)] = '\0';
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const CUctx_st& gpu = gpus.at(device);
  for (const auto& [known, answer] :
       {std::pair(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu.major),
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu.minor},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, gpu.max_shared_bytes},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
        {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 50 << 20}}) {
    if (attribute == known) {
      *value = answer;
      return CUDA_SUCCESS;
    }
  }
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &gpus.at(device);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current = context;
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  *status = state().capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream) {
  return unless(state().capturing, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

CUresult cuMemsetD8Async(CUdeviceptr pointer, unsigned char value, size_t bytes, CUstream) {
  std::memset(reinterpret_cast<void*>(pointer), value, bytes);
  return unless(current == nullptr, CUDA_ERROR_INVALID_CONTEXT);
}

CUresult cuMemsetD32Async(CUdeviceptr pointer, unsigned value, size_t count, CUstream) {
  std::fill_n(reinterpret_cast<unsigned*>(pointer), count, value);
  return unless(current == nullptr, CUDA_ERROR_INVALID_CONTEXT);
}

CUresult cuMemcpyDtoHAsync(void* destination, CUdeviceptr source, size_t bytes, CUstream) {
  std::memcpy(destination, reinterpret_cast<void*>(source), bytes);
  return unless(current == nullptr, CUDA_ERROR_INVALID_CONTEXT);
}

CUresult cuModuleLoadData(CUmodule* loaded, const void* image) {
  if (current == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  if (state().nvrtc_major > state().driver_version / 1000) return CUDA_ERROR_INVALID_IMAGE;
  if (state().capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) {
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  static std::mutex mutex;
  static std::list<CUmod_st> modules;
  const std::scoped_lock lock(mutex);
  *loaded = &modules.emplace_back(CUfunc_st{static_cast<const char*>(image), current});
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule loaded, const char* name) {
  *function = &loaded->function;
  return unless(!std::string_view(name).starts_with("_Z"), CUDA_ERROR_NOT_FOUND);
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = state().static_shared_bytes;
  return unless(attribute != CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, CUDA_ERROR_INVALID_VALUE);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  function->max_dynamic_shared_bytes = value;
  return unless(attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ||
                    value + state().static_shared_bytes > function->context->max_shared_bytes,
                CUDA_ERROR_INVALID_VALUE);
}

CUresult cuOccupancyMaxActiveClusters(int* count, CUfunction function, const CUlaunchConfig* config) {
  if (current != function->context) return CUDA_ERROR_INVALID_HANDLE;
  if (config->numAttrs == 0 || config->attrs[0].id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
    return CUDA_ERROR_INVALID_VALUE;
  *count = fake_cuda::kClusterSms / static_cast<int>(config->attrs[0].value.clusterDim.x);
  return unless(config->gridDimX % config->attrs[0].value.clusterDim.x != 0, CUDA_ERROR_INVALID_CLUSTER_SIZE);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void**) {
  if (current != function->context) return CUDA_ERROR_INVALID_HANDLE;
  if (config->gridDimX == 0 || config->gridDimY == 0 || config->gridDimZ == 0)
    return CUDA_ERROR_INVALID_VALUE;
  if (config->sharedMemBytes > function->max_dynamic_shared_bytes || config->blockDimX > 1024 ||
      config->gridDimX >= 1U << 31 || config->gridDimY > 65535 || config->gridDimZ > 65535) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  fake_cuda::Launch launch{
      function->cubin, current, *config, {config->attrs, config->attrs + config->numAttrs}};
  std::memcpy(&launch.first_parameter_word, parameters[0], sizeof(int));
  state().launches.push_back(launch);
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t rank, void* base,
                                const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  if (current == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  *encoded = {};
  state().tensor_maps.push_back(
      {type, base, {extents, extents + rank}, {strides, strides + rank - 1}, {box, box + rank}, swizzle});
  return unless(breaks_tensor_map_rules(state().tensor_maps.back()), CUDA_ERROR_INVALID_VALUE);
}
