// Where a C++ program's kernels are compiled from, when no Python says so.
#include <fstream>
#include <map>
#include <optional>
#include <thread>

#include "fake_gpu.h"
#include "runtime/compiler.h"
#include "tilesieve/settings.h"

namespace tilesieve {
namespace {

namespace fs = std::filesystem;

void write(const fs::path& file, const char* text = "") {
  fs::create_directories(file.parent_path());
  std::ofstream(file) << text;
}

class ToolchainSearch : public FakeGpu {
 protected:
  ToolchainSearch() {
    runtime::set_toolchain_locator(nullptr);
    for (const char* name : {"CUDA_HOME", "CUDA_PATH", "PATH", "TILESIEVE_NVRTC", "TILESIEVE_CUDA_INCLUDE"}) {
      const char* value = std::getenv(name);
      variables_[name] = value != nullptr ? std::optional<std::string>(value) : std::nullopt;
      unsetenv(name);
    }
    write(folder / "third_party/versions", "4.2\n");
  }

  ~ToolchainSearch() override {
    set_toolchain_paths({});
    for (const auto& [name, value] : variables_) {
      value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
    }
  }

  fs::path toolkit(const char* name, const char* nvrtc = "lib64/libnvrtc.so",
                   const char* headers = "include") {
    const fs::path root = fs::canonical(folder) / name;
    write(root / nvrtc);
    write(root / "bin/nvcc");
    write(root / headers / "cuda_runtime_api.h", "#define CUDART_VERSION  13000\n");
    return root;
  }

 private:
  std::map<std::string, std::optional<std::string>> variables_;
};

TEST_F(ToolchainSearch, EachWayOfNamingOneOutranksThoseBefore) {
  const auto expect = [](const fs::path& root) {
    EXPECT_EQ(toolchain_paths().nvrtc, root / "lib64/libnvrtc.so");
    EXPECT_EQ(toolchain_paths().cuda_headers, root / "include");
  };
  fs::create_symlink(toolkit("of nvcc") / "bin/nvcc", folder / "nvcc");
  setenv("PATH", ("/absent:" + folder.string()).c_str(), 1);
  expect(toolkit("of nvcc"));
  for (const char* name : {"CUDA_PATH", "CUDA_HOME"}) {
    setenv(name, toolkit(name).c_str(), 1);
    expect(toolkit(name));
  }
  setenv("TILESIEVE_NVRTC", (toolkit("ours") / "lib64/libnvrtc.so").c_str(), 1);
  setenv("TILESIEVE_CUDA_INCLUDE", (toolkit("ours") / "include").c_str(), 1);
  expect(toolkit("ours"));
  set_toolchain_paths({.nvrtc = "/set/lib64/libnvrtc.so", .cuda_headers = "/set/include"});
  expect("/set");
}

TEST_F(ToolchainSearch, AToolkitWithoutNvrtcLendsNoHeaders) {
  const fs::path whole = toolkit("conda", "lib/libnvrtc.so.12", "targets/x86_64-linux/include");
  setenv("PATH", (toolkit("partial", "lib64/other.so").string() + "/bin:" + whole.string() + "/bin").c_str(),
         1);
  EXPECT_EQ(toolchain_paths().nvrtc, whole / "lib/libnvrtc.so.12");
  EXPECT_EQ(toolchain_paths().cuda_headers, whole / "targets/x86_64-linux/include");
}

TEST_F(ToolchainSearch, SourcesAreBesideTheFileThatHoldsTheLibrary) {
  EXPECT_EQ(toolchain_paths().sources, fs::canonical("/proc/self/exe").parent_path() / "tilesieve");
}

TEST_F(ToolchainSearch, KernelsAreCompiledWithWhatWasSet) {
  const fs::path headers = toolkit("cuda") / "include";
  set_toolchain_paths({.nvrtc = tools.nvrtc, .cuda_headers = headers, .sources = folder});
  const runtime::KernelSpec spec = {.name = "empty", .source = "", .entry = "empty"};
  EXPECT_FALSE(runtime::compile(spec, 90).from_cache);
  EXPECT_TRUE(runtime::compile(spec, 90).from_cache);
  write(headers / "cuda_runtime_api.h", "#define CUDART_VERSION  13010\n");
  EXPECT_FALSE(runtime::compile(spec, 90).from_cache);
}

TEST_F(ToolchainSearch, WhatIsMissingIsNamedWithItsRemedy) {
  setenv("CUDA_HOME", "/absent", 1);
  const auto expect = [](const ToolchainPaths& paths, const char* fault, const char* remedy) {
    set_toolchain_paths(paths);
    EXPECT_THAT(runtime::toolchain, throws<std::runtime_error>(fault, remedy));
  };
  expect({}, "with NVRTC", "CUDA_HOME or TILESIEVE_NVRTC");
  expect({.nvrtc = tools.nvrtc}, "with CUDA's headers", "CUDA_HOME or TILESIEVE_CUDA_INCLUDE");
  expect({tools.nvrtc, "/wrong", folder}, "/wrong lacks CUDA's", "TILESIEVE_CUDA_INCLUDE");
  expect({tools.nvrtc, toolkit("cuda") / "include", "/wrong"}, "/wrong lacks Tilesieve's",
         "set_toolchain_paths");
}

TEST(CpuThreads, BelongToTheCallingThread) {
  const int before = cpu_threads();
  std::jthread([&] {
    set_cpu_threads(before + 1);
    EXPECT_EQ(cpu_threads(), before + 1);
  }).join();
  EXPECT_EQ(cpu_threads(), before);
  EXPECT_THAT([] { set_cpu_threads(0); }, throws<InvalidArgument>("CPU threads is 0"));
}

}  // namespace
}  // namespace tilesieve
