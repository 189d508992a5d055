#include "attention/cpu/simd_kernels.h"

namespace tilesieve::attention::cpu {
namespace {

struct Portable {
  static constexpr int kVectorBytes = 16;
  static constexpr int kBlockRows =
      4;  // leaves registers for the products where there is no fused multiply-add
};

}  // namespace

template <class T>
Kernels<T> portable_kernels() {
  return SimdKernels<Portable, T>::table("portable");
}

template Kernels<float> portable_kernels();
template Kernels<double> portable_kernels();

}  // namespace tilesieve::attention::cpu
