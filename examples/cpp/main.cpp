// Runs three operators through the C++ API, and checks each against plain loops in float64.
#include <tilesieve/settings.h>

#include <cstdio>
#include <exception>
#include <string_view>

#include "attention.h"
#include "device.h"
#include "experts.h"
#include "norm.h"

namespace {

int failures_on(Device& device) {
  int failures = 0;
  for (const auto check : {attention::check, experts::check, norm::check}) failures += check(device) ? 0 : 1;
  return failures;
}

int failures_on_cpu() {
  tilesieve::set_cpu_threads(2);
  std::printf("On the CPU, with %d threads\n", tilesieve::cpu_threads());
  Cpu cpu;
  return failures_on(cpu);
}

int failures_on_gpu() {
  // set_toolchain_paths would choose others.
  const tilesieve::ToolchainPaths paths = tilesieve::toolchain_paths();
  std::printf("On the GPU, compiling with '%s' and the headers in '%s'\n", paths.nvrtc.c_str(),
              paths.cuda_headers.c_str());
  Gpu gpu;
  return failures_on(gpu);
}

}  // namespace

int main(int argc, char** argv) {
  const bool on_gpu = argc == 2 && std::string_view(argv[1]) == "--gpu";
  if (argc > 1 && !on_gpu) {
    std::fprintf(stderr, "usage: %s [--gpu]\n", argv[0]);
    return 2;
  }
  try {
    std::printf("The kernels' sources are in %s\n", tilesieve::toolchain_paths().sources.c_str());
    return (on_gpu ? failures_on_gpu() : failures_on_cpu()) == 0 ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
