// Compiled kernels on disk, one file each, shared by any number of processes.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "runtime/binary.h"
#include "runtime/files.h"

namespace tilesieve::runtime {

class CacheEntry {
 public:
  // With an empty `folder`, nothing is found and nothing can be stored.
  CacheEntry(const std::filesystem::path& folder, const std::string& name, std::string key);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  // Absent if the entry is missing or damaged.
  [[nodiscard]] std::optional<Binary> load() const;

  // Held while compiling, so that processes which start together compile once.
  [[nodiscard]] FileLock lock() const;

  // Returns what went wrong, if anything did.
  [[nodiscard]] std::optional<std::string> store(const Binary& binary) const;

 private:
  std::filesystem::path path_;
  std::string key_;
};

}  // namespace tilesieve::runtime
