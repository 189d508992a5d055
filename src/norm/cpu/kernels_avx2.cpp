#ifdef __x86_64__

#include "runtime/instruction_sets.h"

#define TS_SIMD_TARGET TS_AVX2
#include "norm/cpu/simd_kernels.h"

namespace tilesieve::norm::cpu {

Kernels avx2_kernels() { return SimdKernels<32>::table("avx2"); }

}  // namespace tilesieve::norm::cpu

#endif
