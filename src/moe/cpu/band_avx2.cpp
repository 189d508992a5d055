#ifdef __x86_64__

#include "runtime/instruction_sets.h"

#define TS_SIMD_TARGET TS_AVX2
#include "moe/cpu/simd_band.h"

namespace tilesieve::moe::cpu {

BandKernel avx2_kernel() { return {"avx2", SimdBand<32>::multiply}; }

}  // namespace tilesieve::moe::cpu

#endif
