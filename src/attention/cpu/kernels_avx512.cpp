#ifdef __x86_64__

#define TS_SIMD_TARGET [[gnu::target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")]]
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
