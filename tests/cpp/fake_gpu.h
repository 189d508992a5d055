// A fixture for host code that compiles and launches kernels: the fake driver and NVRTC, and an empty cache.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <string>

#include "fake_cuda/fake_cuda.h"
#include "runtime/settings.h"

namespace tilesieve {

class FakeGpu : public testing::Test {
 protected:
  FakeGpu() {
    namespace fs = std::filesystem;
    fs::create_directories(tools.kernels);
    for (const char* name : {"libnvrtc.so", "libnvrtc-builtins.so.13.0", "libnvrtc-builtins.so.12.8"}) {
      fs::create_symlink(FAKE_CUDA_LIBRARY, folder / name);
    }
    fake_cuda::reset();
    setenv("TILESIEVE_CACHE_DIR", cache.c_str(), 1);
    unsetenv("TILESIEVE_LINE_INFO");
    unsetenv("TILESIEVE_COMPILE_LOG");
    runtime::set_debug_enabled(false);
    runtime::set_toolchain_locator([this] { return tools; });
  }

  ~FakeGpu() override {
    runtime::set_toolchain_locator(nullptr);
    runtime::set_debug_enabled(false);
    std::filesystem::remove_all(folder);
  }

  static std::filesystem::path new_folder() {
    std::string name = testing::TempDir() + "tilesieve.XXXXXX";
    return mkdtemp(name.data());
  }

  std::filesystem::path folder = new_folder();
  std::filesystem::path cache = folder / "cache";
  runtime::Toolchain tools{.nvrtc = folder / "libnvrtc.so", .kernels = folder / "kernels"};
};

// Matches a callable that throws an Error whose message holds all of these.
template <class Error, class... Pieces>
auto throws(const Pieces&... pieces) {
  return testing::ThrowsMessage<Error>(testing::AllOf(testing::HasSubstr(pieces)...));
}

}  // namespace tilesieve
