#ifdef __x86_64__

#include "runtime/instruction_sets.h"

#define TS_SIMD_TARGET TS_AVX512
#include "moe/cpu/simd_band.h"

namespace tilesieve::moe::cpu {

BandKernel avx512_kernel() { return {"avx512", SimdBand<64>::multiply}; }

}  // namespace tilesieve::moe::cpu

#endif
