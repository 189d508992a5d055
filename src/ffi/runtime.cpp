// Exports for settings and for compiling ahead of time.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/string.h>

#include <algorithm>
#include <array>
#include <vector>

#include "attention/decode/variants.h"
#include "attention/variants.h"
#include "ffi/common.h"
#include "masks/variants.h"
#include "moe/packing.h"
#include "moe/padded/variants.h"
#include "moe/variants.h"
#include "norm/variants.h"
#include "parallel/variants.h"
#include "runtime/compiler.h"
#include "runtime/parallel.h"
#include "runtime/rehearsal.h"
#include "runtime/settings.h"
#include "runtime/toolchain_search.h"

namespace tilesieve::ffi {
namespace {

using tvm::ffi::Any;
using tvm::ffi::Array;
using tvm::ffi::String;

// Each family lists its kernels here.
std::vector<std::vector<runtime::KernelSpec>> families(int compute_capability) {
  return {attention::kernel_specs(compute_capability),    attention::decode::kernel_specs(compute_capability),
          masks::kernel_specs(compute_capability),        moe::kernel_specs(compute_capability),
          moe::packing::kernel_specs(compute_capability), moe::padded::kernel_specs(compute_capability),
          norm::kernel_specs(compute_capability),         parallel::kernel_specs(compute_capability)};
}

// Each as (name, source, entry).
Array<Array<String>> listed(const std::vector<std::vector<runtime::KernelSpec>>& lists) {
  Array<Array<String>> specs;
  for (const auto& family : lists) {
    for (const auto& [name, source, entry] : family) specs.push_back({name, source, entry});
  }
  return specs;
}

Array<Array<String>> kernel_specs(int compute_capability) { return listed(families(compute_capability)); }

// Returns the kernels that `work` would launch.
Array<Array<String>> rehearse(int compute_capability, const tvm::ffi::Function& work) {
  // NOLINTNEXTLINE(misc-const-correctness): `work` adds to it
  runtime::Rehearsal rehearsal(compute_capability);
  work();
  return listed({rehearsal.kernels()});
}

std::string cache_folder() { return runtime::cache_folder(); }

// Returns (cubin, log, file, from the cache, cache error or None).
Array<Any> compile_kernel(const std::string& name, const std::string& source, const std::string& entry,
                          int compute_capability) {
  const auto [binary, file, from_cache, cache_error] =
      runtime::compile({name, source, entry}, compute_capability);
  return {tvm::ffi::Bytes(binary.cubin), binary.log, file.string(), from_cache,
          cache_error ? Any(*cache_error) : Any()};
}

// `locate` returns the members of ToolchainPaths.
void set_toolchain_locator(const tvm::ffi::Function& locate) {
  runtime::set_toolchain_locator([locate] {
    const auto found = locate().cast<Array<String>>();
    return runtime::toolchain_at(
        {.nvrtc = found[0].c_str(), .cuda_headers = found[1].c_str(), .sources = found[2].c_str()});
  });
}

// In the order of runtime::NativeFp4.
constexpr std::array<std::string_view, 4> kNativeFp4Uses = {"tested", "forced", "off", "emulated"};

std::string native_fp4_use() {
  return std::string(kNativeFp4Uses.at(static_cast<int>(runtime::native_fp4_use())));
}

void set_native_fp4_use(const std::string& name) {
  const auto* const found = std::ranges::find(kNativeFp4Uses, name);
  runtime::require(found != kNativeFp4Uses.end(), "the use is '", name,
                   "', but must be tested, forced, off or emulated");
  runtime::set_native_fp4_use(static_cast<runtime::NativeFp4>(found - kNativeFp4Uses.begin()));
}

}  // namespace

TILESIEVE_EXPORT(cache_folder, cache_folder)
TILESIEVE_EXPORT(compile_kernel, compile_kernel)
TILESIEVE_EXPORT(debug_enabled, runtime::debug_enabled)
TILESIEVE_EXPORT(kernel_specs, kernel_specs)
TILESIEVE_EXPORT(native_fp4_use, native_fp4_use)
TILESIEVE_EXPORT(rehearse, rehearse)
TILESIEVE_EXPORT(set_debug_enabled, runtime::set_debug_enabled)
TILESIEVE_EXPORT(set_native_fp4_use, set_native_fp4_use)
TILESIEVE_EXPORT(set_toolchain_locator, set_toolchain_locator)
TILESIEVE_EXPORT(set_warp_level_forced, runtime::set_warp_level_forced)
TILESIEVE_EXPORT(set_worker_count, runtime::set_worker_count)
TILESIEVE_EXPORT(warp_level_forced, runtime::warp_level_forced)
TILESIEVE_EXPORT(worker_count, runtime::worker_count)

}  // namespace tilesieve::ffi
