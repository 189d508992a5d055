#include "runtime/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <random>
#include <system_error>
#include <thread>
#include <utility>

#include "runtime/check.h"

namespace tilesieve::runtime {

std::optional<std::string> read_file(const std::filesystem::path& path) {
  std::error_code error;
  const auto bytes = std::filesystem::file_size(path, error);
  if (error) return std::nullopt;
  std::string contents(bytes, '\0');
  std::ifstream file(path, std::ios::binary);
  if (!file.read(contents.data(), static_cast<std::streamsize>(bytes))) return std::nullopt;
  return contents;
}

void replace_file(const std::filesystem::path& path, std::string_view contents) {
  // Process ids repeat across the hosts and containers that share a folder.
  const std::string draft = concat(path.string(), '.', std::random_device{}(), ".tmp");
  std::ofstream file(draft, std::ios::binary);
  file << contents;
  file.close();
  if (file.fail() || std::rename(draft.c_str(), path.c_str()) != 0) {
    const int reason = errno;
    unlink(draft.c_str());
    throw std::system_error(reason, std::generic_category());
  }
}

FileLock::FileLock(std::filesystem::path path, std::chrono::milliseconds patience)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
  using std::chrono::steady_clock;
  const auto deadline = steady_clock::now() + patience;
  while (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK &&
         steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

FileLock::~FileLock() {
  if (descriptor_ < 0) return;
  unlink(path_.c_str());
  flock(descriptor_, LOCK_UN);  // closing would not be enough while a forked child shares the descriptor
  close(descriptor_);
}

}  // namespace tilesieve::runtime
