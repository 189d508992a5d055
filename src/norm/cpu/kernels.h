// The inner loops of the CPU back end, for each instruction set.
#pragma once

#include <span>

#include "norm/problem.h"

namespace tilesieve::norm::cpu {

struct Kernels {
  const char* instruction_set;

  // Applies `op` to some rows. Whatever it says of them, the parameters are in the arithmetic's type.
  // If it learns, these rows' shares of d_weight are added to `params.terms`.
  void (*sweep)(const Operator& op, const Params& params, RowRange rows);

  // From and to one of the 16-bit types.
  void (*widen)(ElementType type, const void* source, int64_t count, float* target);
  void (*narrow)(ElementType type, const float* source, int64_t count, void* target);
};

// Those that this processor runs, fastest first.
std::span<const Kernels> supported_kernels();

#ifdef __x86_64__
Kernels avx2_kernels();
Kernels avx512_kernels();
#endif

// As in norm/cpu.h, where they are the fastest.
void run(const Problem& problem, Workspace workspace, const Kernels& kernels);

constexpr bool is_narrow(ElementType type) {
  return type == ElementType::kFloat16 || type == ElementType::kBFloat16;
}

}  // namespace tilesieve::norm::cpu
