#include "runtime/nvrtc.h"

#include <algorithm>
#include <utility>

#include "runtime/check.h"
#include "runtime/shared_library.h"

namespace tilesieve::runtime {
namespace {

constexpr int kOldestMajorVersion = 12;
constexpr const char* kAdvice = "; set TILESIEVE_NVRTC to the path of a newer libnvrtc";

struct Program;

}  // namespace

std::string architecture_name(int compute_capability) {
  return concat("sm_", compute_capability, compute_capability >= 90 ? "a" : "");
}

// Declared here because nvrtc.h comes only with the compiler itself, which the build does not need.
#define TILESIEVE_NVRTC_FUNCTION(name, ...) \
  std::add_pointer_t<__VA_ARGS__> name = library.function<__VA_ARGS__>(#name)

struct Nvrtc::Api {
  SharedLibrary library;
  TILESIEVE_NVRTC_FUNCTION(nvrtcVersion, int(int*, int*));
  TILESIEVE_NVRTC_FUNCTION(nvrtcGetErrorString, const char*(int));
  TILESIEVE_NVRTC_FUNCTION(nvrtcGetNumSupportedArchs, int(int*));
  TILESIEVE_NVRTC_FUNCTION(nvrtcGetSupportedArchs, int(int*));
  TILESIEVE_NVRTC_FUNCTION(nvrtcCreateProgram, int(Program**, const char*, const char*, int,
                                                   const char* const*, const char* const*));
  TILESIEVE_NVRTC_FUNCTION(nvrtcDestroyProgram, int(Program**));
  TILESIEVE_NVRTC_FUNCTION(nvrtcAddNameExpression, int(Program*, const char*));
  TILESIEVE_NVRTC_FUNCTION(nvrtcCompileProgram, int(Program*, int, const char* const*));
  TILESIEVE_NVRTC_FUNCTION(nvrtcGetLoweredName, int(Program*, const char*, const char**));
  TILESIEVE_NVRTC_FUNCTION(nvrtcGetProgramLogSize, int(Program*, std::size_t*));
  TILESIEVE_NVRTC_FUNCTION(nvrtcGetProgramLog, int(Program*, char*));
  TILESIEVE_NVRTC_FUNCTION(nvrtcGetCUBINSize, int(Program*, std::size_t*));
  TILESIEVE_NVRTC_FUNCTION(nvrtcGetCUBIN, int(Program*, char*));
};

#undef TILESIEVE_NVRTC_FUNCTION

Nvrtc::Nvrtc(std::filesystem::path library)
    : path_(std::move(library)), api_(new Api{.library = SharedLibrary(path_, "NVRTC 12 or later")}) {
  check(api_->nvrtcVersion(&major_, &minor_));
  require<std::runtime_error>(major_ >= kOldestMajorVersion, path_.string(), " is NVRTC ", version(),
                              ", but Tilesieve needs ", kOldestMajorVersion, " or later", kAdvice);
}

Nvrtc::~Nvrtc() = default;

std::string Nvrtc::version() const { return concat(major_, '.', minor_); }

Binary Nvrtc::compile(const KernelSpec& spec, int compute_capability,
                      std::vector<std::string> options) const {
  require_architecture(compute_capability);
  load_builtins();
  options.push_back("--gpu-architecture=" + architecture_name(compute_capability));
  // From 12.9 NVRTC keeps a cache of its own, for which it initialises the driver.
  if (std::pair(major_, minor_) >= std::pair(12, 9)) options.emplace_back("--no-cache");
  std::vector<const char*> arguments(options.size());
  std::ranges::transform(options, arguments.begin(), [](const std::string& text) { return text.c_str(); });

  Program* program = nullptr;
  const std::string file_name = spec.name + ".cu";
  check(api_->nvrtcCreateProgram(&program, spec.source.c_str(), file_name.c_str(), 0, nullptr, nullptr));
  const std::unique_ptr<Program*, int (*)(Program**)> destroy(&program, api_->nvrtcDestroyProgram);
  const auto fetch = [&](auto* get_size, auto* get) {
    std::size_t bytes = 0;
    check(get_size(program, &bytes));
    std::string contents(bytes, '\0');
    check(get(program, contents.data()));
    return contents;
  };

  check(api_->nvrtcAddNameExpression(program, spec.entry.c_str()));
  const int result = api_->nvrtcCompileProgram(program, static_cast<int>(arguments.size()), arguments.data());
  std::string log = fetch(api_->nvrtcGetProgramLogSize, api_->nvrtcGetProgramLog);
  std::erase(log, '\0');
  require<std::runtime_error>(result == 0, "NVRTC ", version(), " (", path_.string(), ") cannot compile ",
                              spec.name, " for ", architecture_name(compute_capability), ": ",
                              api_->nvrtcGetErrorString(result), '\n', log);

  const char* symbol = nullptr;
  check(api_->nvrtcGetLoweredName(program, spec.entry.c_str(), &symbol));
  return {.symbol = symbol, .log = log, .cubin = fetch(api_->nvrtcGetCUBINSize, api_->nvrtcGetCUBIN)};
}

void Nvrtc::require_architecture(int compute_capability) const {
  int count = 0;
  check(api_->nvrtcGetNumSupportedArchs(&count));
  std::vector<int> known(count);
  check(api_->nvrtcGetSupportedArchs(known.data()));
  require<Unsupported>(std::ranges::count(known, compute_capability) > 0, path_.string(), " is NVRTC ",
                       version(), ", which does not know ", architecture_name(compute_capability), kAdvice);
}

// NVRTC opens its builtins by bare name, and a wheel's folder is not on the loader's path. A library that is
// already loaded answers to its name.
void Nvrtc::load_builtins() const {
  const SharedLibrary builtins(path_.parent_path() / ("libnvrtc-builtins.so." + version()),
                               "the builtins library that belongs beside NVRTC");
}

void Nvrtc::check(int result) const {
  if (result != 0) fail<std::runtime_error>(path_.string(), " failed: ", api_->nvrtcGetErrorString(result));
}

}  // namespace tilesieve::runtime
