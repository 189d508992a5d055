// What every export shares: argument conversion, the current stream, and errors that Python understands.
#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>

#include <new>
#include <optional>
#include <utility>

#include "runtime/check.h"
#include "runtime/rehearsal.h"
#include "runtime/tensor.h"
#include "tilesieve/core.h"

namespace tilesieve::ffi {

using tvm::ffi::Optional;
using tvm::ffi::TensorView;

// Valid for the duration of the call. In a rehearsal every tensor passes for the imagined GPU's.
inline Tensor view(const TensorView& tensor) {
  return {.data = tensor.data_ptr(),
          .device = runtime::rehearsal() != nullptr ? DLDevice{kDLCUDA, 0} : tensor.device(),
          .ndim = tensor.ndim(),
          .dtype = tensor.dtype(),
          .shape = const_cast<std::int64_t*>(tensor.shape().data()),
          .strides = const_cast<std::int64_t*>(tensor.strides().data()),
          .byte_offset = tensor.byte_offset()};
}

inline std::optional<Tensor> view(const Optional<TensorView>& tensor) {
  return tensor.has_value() ? std::optional(view(tensor.value())) : std::nullopt;
}

// All the bytes of a contiguous tensor.
inline Workspace workspace_of(const TensorView& buffer) {
  const Tensor tensor = view(buffer);
  runtime::require(runtime::is_contiguous(tensor), "workspace must be contiguous");
  return {.data = runtime::data(tensor), .bytes = tvm::ffi::GetDataSize(tensor)};
}

// `whose` names the device for the error, as in "q's".
inline Workspace workspace_on(DLDevice device, const char* whose, const TensorView& buffer) {
  runtime::require(view(buffer).device == device, "workspace is on ", buffer.device(), ", but must be on ",
                   whose, " device, ", device);
  return workspace_of(buffer);
}

// tvm-ffi asks the framework for this when it converts the call's first GPU tensor.
inline Stream current_stream(DLDevice device) {
  return device.device_type == kDLCPU ? nullptr : TVMFFIEnvGetStream(device.device_type, device.device_id);
}

template <auto Function>
struct WithPythonErrors;

template <class Result, class... Arguments, Result (*Function)(Arguments...)>
struct WithPythonErrors<Function> {
  static Result call(Arguments... arguments) {
    try {
      return Function(std::forward<Arguments>(arguments)...);
    } catch (const tvm::ffi::Error&) {
      throw;
    } catch (const InvalidArgument& error) {
      throw tvm::ffi::Error("ValueError", error.what(), "");
    } catch (const Unsupported& error) {
      throw tvm::ffi::Error("NotImplementedError", error.what(), "");
    } catch (const std::bad_alloc&) {
      throw tvm::ffi::Error("MemoryError", "out of host memory", "");
    } catch (const std::exception& error) {
      throw tvm::ffi::Error("RuntimeError", error.what(), "");
    }
  }
};

}  // namespace tilesieve::ffi

// Makes `function` callable from Python as library().name(...). Use it outside any unnamed namespace.
// NOLINTBEGIN(clang-diagnostic-unused-parameter): tvm-ffi's wrapper ignores its `self`
#define TILESIEVE_EXPORT(name, function) \
  TVM_FFI_DLL_EXPORT_TYPED_FUNC(name, ::tilesieve::ffi::WithPythonErrors<function>::call)
// NOLINTEND(clang-diagnostic-unused-parameter)
