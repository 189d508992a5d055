// What the environment and the embedding program decide.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace tilesieve::runtime {

// An environment variable; empty if it is not set.
std::string_view variable(const char* name);

// Where the compiler and the sources are.
struct Toolchain {
  std::filesystem::path nvrtc;    // the shared library
  std::filesystem::path kernels;  // our device code, which cache keys cover by content
  // CUTLASS, CCCL and the CUDA headers. They run to megabytes, so cache keys cover them by version.
  std::vector<std::filesystem::path> library_headers;
  std::string library_versions;
};

// `locate` runs when a kernel is first needed, so that CPU users never look for NVRTC.
// It may throw, and may run on several threads at once. Without one, toolchain_paths() decides.
void set_toolchain_locator(std::function<Toolchain()> locate);
Toolchain toolchain();

// TILESIEVE_CACHE_DIR, else tilesieve/ in the user's cache folder; empty if there is neither.
std::filesystem::path cache_folder();

// TILESIEVE_LINE_INFO: kernels carry source lines for profilers and compute-sanitizer.
bool line_info_enabled();

// TILESIEVE_COMPILE_LOG: report each kernel compiled or read from the cache, with the compiler's output.
bool compile_log_enabled();

// TILESIEVE_DEBUG: kernels bound their barrier waits, and operators check values that live on the device.
// Cheap enough to ask on every call.
bool debug_enabled();
void set_debug_enabled(bool enabled);

// TILESIEVE_WARP_LEVEL: a Hopper GPU runs the kernels for other GPUs instead of its own.
bool warp_level_forced();
void set_warp_level_forced(bool forced);

// TILESIEVE_NATIVE_FP4: when the experts use Blackwell's sparse FP4 instructions.
enum class NativeFp4 : std::uint8_t {
  kTested,    // unset: once this kind of GPU has passed the self-test
  kForced,    // 1
  kOff,       // 0
  kEmulated,  // emulate: any GPU runs sm_120's kernel, with the instruction in software
};
NativeFp4 native_fp4_use();
void set_native_fp4_use(NativeFp4 use);

}  // namespace tilesieve::runtime
