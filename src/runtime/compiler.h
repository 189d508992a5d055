// From a kernel's spec to its binary, by way of the cache. Needs no GPU.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "runtime/binary.h"
#include "runtime/kernel.h"

namespace tilesieve::runtime {

struct Compilation {
  Binary binary;
  std::filesystem::path file;  // its place in the cache
  bool from_cache = false;
  std::optional<std::string> cache_error;  // why a new binary could not be stored
};

Compilation compile(const KernelSpec& spec, int compute_capability);

// Changes whenever the kernels' sources or their compiler do, but not with the debugging switches.
std::string fingerprint(const std::vector<KernelSpec>& specs, int compute_capability);

}  // namespace tilesieve::runtime
