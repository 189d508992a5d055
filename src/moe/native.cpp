#include "moe/native.h"

#include <iostream>
#include <mutex>

#include "moe/packing.h"
#include "moe/variants.h"
#include "runtime/check.h"
#include "runtime/compiler.h"
#include "runtime/digest.h"
#include "runtime/files.h"
#include "runtime/settings.h"
#include "tilesieve/moe.h"

namespace tilesieve {
namespace moe::native {
namespace {

namespace fs = std::filesystem;
using runtime::concat;
using runtime::NativeFp4;

constexpr const char* kCacheAdvice = "; set TILESIEVE_CACHE_DIR to a writable folder";

fs::path record_path(const runtime::Device& device) {
  const int capability = device.compute_capability;
  const std::string kernels =
      runtime::fingerprint(native_kernel_specs(native_multiplier(capability).value()), capability);
  const std::string packer = runtime::fingerprint(packing::kernel_specs(capability), capability);
  const std::string key = runtime::Digest().add(device.name).add(kernels).add(packer).hex();
  return runtime::cache_folder() / concat("native_fp4.sm_", capability, '.', key, ".passed");
}

void warn_of_missing_test(const runtime::Device& device) {
  static std::once_flag once;
  std::call_once(once, [&] {
    std::cerr << concat("tilesieve: warning: the experts do not use the sparse FP4 instructions of this ",
                        device.name,
                        " until `tilesieve selftest` has passed on one; TILESIEVE_NATIVE_FP4=1 uses them "
                        "untested, and TILESIEVE_NATIVE_FP4=0 ends this warning\n");
  });
}

bool is_wanted(const runtime::Device& device) {
  const NativeFp4 use = runtime::native_fp4_use();
  if (use == NativeFp4::kOff || runtime::warp_level_forced() || !multiplier(device)) return false;
  if (use != NativeFp4::kTested || has_passed(device)) return true;
  warn_of_missing_test(device);
  return false;
}

}  // namespace

std::optional<Multiplier> multiplier(const runtime::Device& device) {
  if (runtime::native_fp4_use() == NativeFp4::kEmulated) return Multiplier::kSm120Twin;
  return native_multiplier(device.compute_capability);
}

bool has_instruction(const runtime::Device& device) {
  return native_multiplier(device.compute_capability).has_value();
}

bool has_passed(const runtime::Device& device) {
  return has_instruction(device) && !runtime::cache_folder().empty() &&
         runtime::read_file(record_path(device));
}

fs::path record(const runtime::Device& device, bool passed) {
  runtime::require<Unsupported>(has_instruction(device), "a ", device.name,
                                " has no sparse FP4 instructions to test");
  runtime::require<std::runtime_error>(!runtime::cache_folder().empty(),
                                       "there is no home folder to record the test in", kCacheAdvice);
  const fs::path path = record_path(device);
  try {
    if (passed) {
      fs::create_directories(path.parent_path());
      runtime::replace_file(path, device.name + '\n');
    } else {
      fs::remove(path);
    }
  } catch (const std::system_error& error) {
    runtime::fail<std::runtime_error>("cannot record the test in ", path.parent_path().string(), ": ",
                                      error.code().message(), kCacheAdvice);
  }
  return path;
}

}  // namespace moe::native

WeightOrder best_weight_order(DLDevice device) {
  const bool native =
      device.device_type == kDLCUDA && moe::native::is_wanted(runtime::device(device.device_id));
  return native ? WeightOrder::kNativeFp4 : WeightOrder::kGeneral;
}

}  // namespace tilesieve
