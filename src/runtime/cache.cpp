#include "runtime/cache.h"

#include <system_error>
#include <utility>

#include "runtime/check.h"
#include "runtime/digest.h"

namespace tilesieve::runtime {
namespace {

// Far longer than any compilation, so this only matters if the lock's holder is suspended.
constexpr std::chrono::minutes kPatience{2};

// An entry is: checksum, symbol, NUL, log, NUL, cubin. The checksum covers the key too.
std::string checksum(const std::string& key, std::string_view body) {
  return Digest().add(key).add(body).hex();
}

std::string take_text(std::string_view& rest) {
  std::string text(rest.substr(0, rest.find('\0')));
  rest.remove_prefix(text.size() + 1);
  return text;
}

}  // namespace

CacheEntry::CacheEntry(const std::filesystem::path& folder, const std::string& name, std::string key)
    : key_(std::move(key)) {
  if (!folder.empty()) path_ = folder / concat(name, '.', key_, ".kernel");
}

std::optional<Binary> CacheEntry::load() const {
  const std::optional<std::string> contents = read_file(path_);
  if (!contents || contents->size() < Digest::kHexDigits) return std::nullopt;
  std::string_view body = std::string_view(*contents).substr(Digest::kHexDigits);
  if (!contents->starts_with(checksum(key_, body))) return std::nullopt;
  return Binary{.symbol = take_text(body), .log = take_text(body), .cubin = std::string(body)};
}

FileLock CacheEntry::lock() const {
  std::error_code reported_by_store;
  std::filesystem::create_directories(path_.parent_path(), reported_by_store);
  return {std::filesystem::path(path_).replace_extension(path_.empty() ? "" : ".lock"), kPatience};
}

std::optional<std::string> CacheEntry::store(const Binary& binary) const {
  constexpr const char* kAdvice = "; set TILESIEVE_CACHE_DIR to a writable folder";
  if (path_.empty()) return concat("there is no home folder to cache kernels in", kAdvice);
  const std::string body = binary.symbol + '\0' + binary.log + '\0' + binary.cubin;
  try {
    std::filesystem::create_directories(path_.parent_path());
    replace_file(path_, checksum(key_, body) + body);
    return std::nullopt;
  } catch (const std::system_error& error) {
    return concat("cannot cache kernels in ", path_.parent_path().string(), ": ", error.code().message(),
                  kAdvice);
  }
}

}  // namespace tilesieve::runtime
