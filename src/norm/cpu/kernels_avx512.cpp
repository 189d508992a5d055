#ifdef __x86_64__

#include "runtime/instruction_sets.h"

#define TS_SIMD_TARGET TS_AVX512
#include "norm/cpu/simd_kernels.h"

namespace tilesieve::norm::cpu {

Kernels avx512_kernels() { return SimdKernels<64>::table("avx512"); }

}  // namespace tilesieve::norm::cpu

#endif
