#ifdef __x86_64__

#include "runtime/instruction_sets.h"

#define TS_SIMD_TARGET TS_AVX2
#include "attention/cpu/simd_kernels.h"

namespace tilesieve::attention::cpu {
namespace {

struct Avx2 {
  static constexpr int kVectorBytes = 32;
  static constexpr int kBlockRows = 6;  // 12 sums and 3 operands in 16 registers
};

}  // namespace

template <class T>
Kernels<T> avx2_kernels() {
  return SimdKernels<Avx2, T>::table("avx2");
}

template Kernels<float> avx2_kernels();
template Kernels<double> avx2_kernels();

}  // namespace tilesieve::attention::cpu

#endif
