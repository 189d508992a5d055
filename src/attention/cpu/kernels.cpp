#include "attention/cpu/kernels.h"

#include <vector>

#include "runtime/instruction_sets.h"

namespace tilesieve::attention::cpu {

template <class T>
std::span<const Kernels<T>> supported_kernels() {
  static const std::vector<Kernels<T>> supported = [] {
    std::vector<Kernels<T>> kernels;
#ifdef __x86_64__
    if (runtime::has_avx512()) kernels.push_back(avx512_kernels<T>());
    if (runtime::has_avx2()) kernels.push_back(avx2_kernels<T>());
#endif
    kernels.push_back(portable_kernels<T>());
    return kernels;
  }();
  return supported;
}

template std::span<const Kernels<float>> supported_kernels();
template std::span<const Kernels<double>> supported_kernels();

}  // namespace tilesieve::attention::cpu
