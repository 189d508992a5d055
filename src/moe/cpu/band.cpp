#include "moe/cpu/band.h"

#include <vector>

#include "moe/cpu/simd_band.h"
#include "runtime/instruction_sets.h"

namespace tilesieve::moe::cpu {

std::span<const BandKernel> supported_kernels() {
  static const std::vector<BandKernel> supported = [] {
    std::vector<BandKernel> kernels;
#ifdef __x86_64__
    if (runtime::has_avx512()) kernels.push_back(avx512_kernel());
    if (runtime::has_avx2()) kernels.push_back(avx2_kernel());
#endif
    kernels.push_back({"portable", SimdBand<16>::multiply});
    return kernels;
  }();
  return supported;
}

}  // namespace tilesieve::moe::cpu
