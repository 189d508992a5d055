#include "runtime/compiler.h"

#include <iostream>
#include <set>
#include <utility>
#include <vector>

#include "runtime/cache.h"
#include "runtime/check.h"
#include "runtime/digest.h"
#include "runtime/nvrtc.h"
#include "runtime/settings.h"

namespace tilesieve::runtime {
namespace {

namespace fs = std::filesystem;

// Raise this when the layout of an entry changes.
constexpr std::string_view kCacheFormat = "1";

std::vector<std::string> code_options() {
  std::vector<std::string> options{"--std=c++20", "--device-as-default-execution-space", "-DNDEBUG",
                                   "--ptxas-options=-v"};
  if (debug_enabled()) options.emplace_back("-DTILESIEVE_DEBUG");
  if (line_info_enabled()) options.emplace_back("--generate-line-info");
  return options;
}

// Includes are found without preprocessing, so one in a dead branch counts too. That errs towards
// recompiling.
std::vector<std::string> included_names(const std::string& source) {
  std::vector<std::string> names;
  std::istringstream lines(source);
  for (std::string line; std::getline(lines, line);) {
    const auto hash = line.find_first_not_of(" \t");
    if (hash == std::string::npos || line[hash] != '#') continue;
    const auto opening = line.find_first_of("\"<", line.find("include"));
    if (opening == std::string::npos) continue;
    names.push_back(line.substr(opening + 1, line.find_first_of("\">", opening + 1) - opening - 1));
  }
  return names;
}

// Adds `source` and every file of ours that it reaches. Paths stay out, so a cache serves any installation.
void add_sources(Digest& digest, const std::string& source, const fs::path& kernels) {
  std::set<fs::path> seen;
  std::vector<std::pair<std::string, fs::path>> pending{{source, kernels}};
  while (!pending.empty()) {
    const auto [text, folder] = std::move(pending.back());
    pending.pop_back();
    digest.add(text);
    for (const std::string& name : included_names(text)) {
      for (const fs::path& base : {folder, kernels}) {
        const fs::path path = (base / name).lexically_normal();
        if (!seen.insert(path).second) continue;
        if (auto header = read_file(path)) pending.emplace_back(std::move(*header), path.parent_path());
      }
    }
  }
}

void add_kernel(Digest& digest, const KernelSpec& spec, int compute_capability, const Toolchain& tools,
                const Nvrtc& nvrtc) {
  digest.add(nvrtc.version()).add(tools.library_versions);
  digest.add(architecture_name(compute_capability)).add(spec.entry);
  add_sources(digest, spec.source, tools.kernels);
}

std::string cache_key(const KernelSpec& spec, int compute_capability, const std::vector<std::string>& options,
                      const Toolchain& tools, const Nvrtc& nvrtc) {
  Digest digest;
  add_kernel(digest.add(kCacheFormat), spec, compute_capability, tools, nvrtc);
  for (const std::string& option : options) digest.add(option);
  if (line_info_enabled()) digest.add(tools.kernels.native());  // line tables hold paths
  return digest.hex();
}

std::vector<std::string> with_include_paths(std::vector<std::string> options, const Toolchain& tools) {
  options.push_back("-I" + tools.kernels.string());
  for (const fs::path& folder : tools.library_headers) options.push_back("-I" + folder.string());
  return options;
}

Compilation load_or_compile(const KernelSpec& spec, int compute_capability) {
  const Toolchain tools = toolchain();
  const Nvrtc nvrtc(tools.nvrtc);
  const std::vector<std::string> options = code_options();
  const auto current_key = [&] { return cache_key(spec, compute_capability, options, tools, nvrtc); };
  const std::string key = current_key();
  const CacheEntry entry(cache_folder(), concat(spec.name, '.', architecture_name(compute_capability)), key);

  if (auto binary = entry.load())
    return {.binary = std::move(*binary), .file = entry.path(), .from_cache = true};
  const FileLock lock = entry.lock();
  if (auto binary = entry.load())
    return {.binary = std::move(*binary), .file = entry.path(), .from_cache = true};

  Compilation fresh{.binary = nvrtc.compile(spec, compute_capability, with_include_paths(options, tools)),
                    .file = entry.path()};
  // A header edited meanwhile would leave the new code under the old key.
  if (current_key() == key) fresh.cache_error = entry.store(fresh.binary);
  return fresh;
}

}  // namespace

Compilation compile(const KernelSpec& spec, int compute_capability) {
  const bool report = compile_log_enabled();
  const auto start = std::chrono::steady_clock::now();
  Compilation compilation = load_or_compile(spec, compute_capability);
  if (report) {
    const auto elapsed = std::chrono::steady_clock::now() - start;
    std::cerr << concat("tilesieve: ", spec.name, " for ", architecture_name(compute_capability),
                        compilation.from_cache ? " read from the cache in " : " compiled in ",
                        elapsed / std::chrono::milliseconds(1), " ms\n", compilation.binary.log);
  }
  return compilation;
}

std::string fingerprint(const std::vector<KernelSpec>& specs, int compute_capability) {
  const Toolchain tools = toolchain();
  const Nvrtc nvrtc(tools.nvrtc);
  Digest digest;
  for (const KernelSpec& spec : specs) add_kernel(digest, spec, compute_capability, tools, nvrtc);
  return digest.hex();
}

}  // namespace tilesieve::runtime
