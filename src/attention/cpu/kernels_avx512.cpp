#ifdef __x86_64__

#include "runtime/instruction_sets.h"

#define TS_SIMD_TARGET TS_AVX512
#include "attention/cpu/simd_kernels.h"

namespace tilesieve::attention::cpu {
namespace {

struct Avx512 {
  static constexpr int kVectorBytes = 64;
  static constexpr int kBlockRows = 8;  // more would run out of registers for the rows' addresses
};

}  // namespace

template <class T>
Kernels<T> avx512_kernels() {
  return SimdKernels<Avx512, T>::table("avx512");
}

template Kernels<float> avx512_kernels();
template Kernels<double> avx512_kernels();

}  // namespace tilesieve::attention::cpu

#endif
