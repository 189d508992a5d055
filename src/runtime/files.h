// File operations that stay right when processes race or die.
#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace tilesieve::runtime {

// Absent unless `path` is a regular file that can be read.
std::optional<std::string> read_file(const std::filesystem::path& path);

// Readers see the old file or the whole new one. Throws std::system_error and leaves nothing behind on
// failure.
void replace_file(const std::filesystem::path& path, std::string_view contents);

// Takes turns with other threads and processes; the system frees the lock if its holder dies.
// It only spares duplicate work, so it gives up quietly where there is no locking, or after `patience`.
class FileLock {
 public:
  FileLock(std::filesystem::path path, std::chrono::milliseconds patience);
  ~FileLock();
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;

 private:
  std::filesystem::path path_;
  int descriptor_;
};

}  // namespace tilesieve::runtime
