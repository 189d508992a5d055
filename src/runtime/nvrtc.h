// NVIDIA's run-time compiler.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "runtime/binary.h"
#include "runtime/kernel.h"

namespace tilesieve::runtime {

// "sm_80", or from Hopper on "sm_90a": the target that unlocks a chip's own instructions.
std::string architecture_name(int compute_capability);

class Nvrtc {
 public:
  // Throws std::runtime_error if the library is missing, is not NVRTC, or is too old.
  explicit Nvrtc(std::filesystem::path library);
  ~Nvrtc();
  Nvrtc(const Nvrtc&) = delete;
  Nvrtc& operator=(const Nvrtc&) = delete;

  // "13.0"
  [[nodiscard]] std::string version() const;

  // Throws Unsupported for an architecture that this version does not know, and
  // std::runtime_error with the compiler's log if the source does not compile.
  [[nodiscard]] Binary compile(const KernelSpec& spec, int compute_capability,
                               std::vector<std::string> options) const;

 private:
  struct Api;

  void require_architecture(int compute_capability) const;
  void load_builtins() const;
  void check(int result) const;

  std::filesystem::path path_;
  std::unique_ptr<const Api> api_;
  int major_ = 0;
  int minor_ = 0;
};

}  // namespace tilesieve::runtime
