#include "runtime/toolchain_search.h"

#include <cstdint>
#include <fstream>
#include <sstream>
#include <vector>

#include "runtime/check.h"
#include "runtime/files.h"

namespace tilesieve::runtime {
namespace {

namespace fs = std::filesystem;

constexpr const char* kVersionHeader = "cuda_runtime_api.h";

// A folder that may not be entered is only one less place to look.
bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

// The file that holds this code. dladdr would give it as it was opened, perhaps from another working folder.
fs::path this_library() {
  const auto address = reinterpret_cast<std::uintptr_t>(&this_library);
  std::ifstream mappings("/proc/self/maps");
  for (std::string line; std::getline(mappings, line);) {
    std::uintptr_t begin = 0;
    std::uintptr_t end = 0;
    char dash = 0;
    std::istringstream(line) >> std::hex >> begin >> dash >> end;
    const auto name = line.find('/');
    if (begin <= address && address < end && name != std::string::npos) return line.substr(name);
  }
  return {};
}

std::vector<fs::path> possible_toolkits() {
  for (const char* name : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const fs::path chosen = variable(name); !chosen.empty()) return {chosen};
  }
  std::vector<fs::path> toolkits;
  std::istringstream folders{std::string(variable("PATH"))};
  for (std::string folder; std::getline(folders, folder, ':');) {
    const fs::path nvcc = fs::path(folder) / "nvcc";
    if (is_file(nvcc)) toolkits.push_back(fs::canonical(nvcc).parent_path().parent_path());
  }
  toolkits.insert(toolkits.end(), {"/usr/local/cuda", "/usr"});
  return toolkits;
}

// The layouts are NVIDIA's, that of conda and the wheels, and Debian's. Only a full toolkit has the bare
// name.
fs::path nvrtc_of(const fs::path& toolkit) {
  for (const char* folder : {"lib64", "lib", "lib/x86_64-linux-gnu"}) {
    for (const char* name : {"libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12"}) {
      if (is_file(toolkit / folder / name)) return toolkit / folder / name;
    }
  }
  return {};
}

fs::path headers_of(const fs::path& toolkit) {
  for (const char* folder : {"include", "targets/x86_64-linux/include"}) {
    if (is_file(toolkit / folder / kVersionHeader)) return toolkit / folder;
  }
  return {};
}

std::string cuda_version(const fs::path& headers) {
  constexpr std::string_view kDefinition = "#define CUDART_VERSION";
  const std::string text = read_file(headers / kVersionHeader).value_or("");
  const auto start = text.find(kDefinition);
  require<std::runtime_error>(start != std::string::npos, headers.string(), " lacks CUDA's ", kVersionHeader,
                              "; set TILESIEVE_CUDA_INCLUDE to the folder of CUDA's headers");
  std::string version;
  std::istringstream(text.substr(start + kDefinition.size())) >> version;
  return version;
}

void require_found(const fs::path& path, const char* what, const char* variable_name) {
  require<std::runtime_error>(!path.empty(), "GPU kernels are compiled with ", what,
                              ", which no CUDA toolkit was found to hold; set CUDA_HOME or ", variable_name,
                              ", or call tilesieve::set_toolchain_paths");
}

}  // namespace

ToolchainPaths with_defaults(ToolchainPaths paths) {
  if (paths.nvrtc.empty()) paths.nvrtc = variable("TILESIEVE_NVRTC");
  if (paths.cuda_headers.empty()) paths.cuda_headers = variable("TILESIEVE_CUDA_INCLUDE");
  for (const fs::path& toolkit : possible_toolkits()) {
    if (paths.nvrtc.empty()) paths.nvrtc = nvrtc_of(toolkit);
    if (!paths.nvrtc.empty() && paths.cuda_headers.empty()) paths.cuda_headers = headers_of(toolkit);
  }
  if (paths.sources.empty()) paths.sources = this_library().replace_filename("tilesieve");
  return paths;
}

Toolchain toolchain_at(const ToolchainPaths& paths) {
  require_found(paths.nvrtc, "NVRTC", "TILESIEVE_NVRTC");
  require_found(paths.cuda_headers, "CUDA's headers", "TILESIEVE_CUDA_INCLUDE");
  const fs::path kernels = paths.sources / "kernels";
  const fs::path third_party = paths.sources / "third_party";
  const std::optional<std::string> versions = read_file(third_party / "versions");
  require<std::runtime_error>(versions && fs::is_directory(kernels), paths.sources.string(),
                              " lacks Tilesieve's kernels/ and third_party/; keep that folder beside the "
                              "library, or call tilesieve::set_toolchain_paths");
  return {.nvrtc = paths.nvrtc,
          .kernels = fs::canonical(kernels),
          .library_headers = {third_party, third_party / "cccl", paths.cuda_headers},
          .library_versions = *versions + cuda_version(paths.cuda_headers)};
}

}  // namespace tilesieve::runtime
