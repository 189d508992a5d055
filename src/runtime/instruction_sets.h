// The instruction sets for which the CPU back ends compile their inner loops.
//
// An attribute on each function, unlike a compiler flag, keeps those instructions out of inline functions
// that other files share.
#pragma once

#ifdef __x86_64__

#define TS_AVX2 [[gnu::target("avx2,fma")]]
#define TS_AVX512 [[gnu::target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")]]

namespace tilesieve::runtime {

inline bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

inline bool has_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

}  // namespace tilesieve::runtime

#endif
