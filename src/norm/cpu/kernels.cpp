#include "norm/cpu/kernels.h"

#include <vector>

#include "norm/cpu/simd_kernels.h"
#include "runtime/instruction_sets.h"

namespace tilesieve::norm::cpu {

std::span<const Kernels> supported_kernels() {
  static const std::vector<Kernels> supported = [] {
    std::vector<Kernels> kernels;
#ifdef __x86_64__
    if (runtime::has_avx512()) kernels.push_back(avx512_kernels());
    if (runtime::has_avx2()) kernels.push_back(avx2_kernels());
#endif
    kernels.push_back(SimdKernels<16>::table("portable"));
    return kernels;
  }();
  return supported;
}

}  // namespace tilesieve::norm::cpu
