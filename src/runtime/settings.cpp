#include "runtime/settings.h"

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "runtime/check.h"
#include "runtime/parallel.h"
#include "runtime/rehearsal.h"
#include "runtime/toolchain_search.h"
#include "tilesieve/settings.h"

namespace tilesieve::runtime {
namespace {

bool switch_is_on(const char* name) {
  const std::string_view value = variable(name);
  require(value.empty() || value == "0" || value == "1", name, " is '", value, "', but must be 0 or 1");
  return value == "1";
}

std::atomic<bool>& debug_switch() {
  static std::atomic<bool> enabled = switch_is_on("TILESIEVE_DEBUG");
  return enabled;
}

std::atomic<bool>& warp_level_switch() {
  static std::atomic<bool> forced = switch_is_on("TILESIEVE_WARP_LEVEL");
  return forced;
}

NativeFp4 native_fp4_variable() {
  const std::string_view value = variable("TILESIEVE_NATIVE_FP4");
  if (value.empty()) return NativeFp4::kTested;
  if (value == "emulate") return NativeFp4::kEmulated;
  require(value == "0" || value == "1", "TILESIEVE_NATIVE_FP4 is '", value, "', but must be 0, 1 or emulate");
  return value == "1" ? NativeFp4::kForced : NativeFp4::kOff;
}

std::atomic<NativeFp4>& native_fp4_switch() {
  static std::atomic<NativeFp4> use = native_fp4_variable();
  return use;
}

struct Locator {
  std::mutex mutex;
  std::function<Toolchain()> locate;
  ToolchainPaths paths;  // serve where there is no such function
};

// Never destroyed: the function may belong to an interpreter that has shut down by then.
Locator& locator() {
  static auto* const instance = new Locator;
  return *instance;
}

}  // namespace

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

void set_toolchain_locator(std::function<Toolchain()> locate) {
  const std::scoped_lock lock(locator().mutex);
  locator().locate.swap(locate);
}

Toolchain toolchain() {
  std::unique_lock lock(locator().mutex);
  const auto locate = locator().locate;
  lock.unlock();  // `locate` may wait for an interpreter's lock, whose holder may be waiting for ours
  return locate ? locate() : toolchain_at(toolchain_paths());
}

std::filesystem::path cache_folder() {
  using std::filesystem::path;
  if (const path chosen = variable("TILESIEVE_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const path caches = variable("XDG_CACHE_HOME"); !caches.empty()) return caches / "tilesieve";
  if (const path home = variable("HOME"); !home.empty()) return home / ".cache" / "tilesieve";
  return {};
}

bool line_info_enabled() { return switch_is_on("TILESIEVE_LINE_INFO"); }

bool compile_log_enabled() { return switch_is_on("TILESIEVE_COMPILE_LOG"); }

// A rehearsal has no values to check.
bool debug_enabled() { return debug_switch().load(std::memory_order_relaxed) && rehearsal() == nullptr; }

void set_debug_enabled(bool enabled) { debug_switch() = enabled; }

bool warp_level_forced() { return warp_level_switch().load(std::memory_order_relaxed); }

void set_warp_level_forced(bool forced) { warp_level_switch() = forced; }

NativeFp4 native_fp4_use() { return native_fp4_switch().load(std::memory_order_relaxed); }

void set_native_fp4_use(NativeFp4 use) { native_fp4_switch() = use; }

}  // namespace tilesieve::runtime

namespace tilesieve {

void set_toolchain_paths(const ToolchainPaths& paths) {
  const std::scoped_lock lock(runtime::locator().mutex);
  runtime::locator().paths = paths;
}

ToolchainPaths toolchain_paths() {
  const std::scoped_lock lock(runtime::locator().mutex);
  return runtime::with_defaults(runtime::locator().paths);
}

void set_cpu_threads(int count) { runtime::set_worker_count(count); }

int cpu_threads() { return runtime::worker_count(); }

}  // namespace tilesieve
