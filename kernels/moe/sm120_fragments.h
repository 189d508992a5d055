// What one lane gives to sm_120's sparse FP4 instruction, which takes a whole step of a strip and of a group.
#pragma once

#include <cuda/std/cstring>

#include "moe/tile_shape.h"

namespace tilesieve::moe {

struct WeightFragment {
  uint32_t codes[4];
  uint32_t positions;
  uint32_t scales;
};

struct TokenFragment {
  uint32_t codes[4];
  uint32_t scales;
};

TS_PORTABLE uint32_t load_word(const void* first) {
  uint32_t word = 0;
  cuda::std::memcpy(&word, __builtin_assume_aligned(first, sizeof(word)), sizeof(word));
  return word;
}

// The lane's word of each of four core matrices. core(i) is where the i-th starts.
template <class Core>
TS_PORTABLE void load_cores(uint32_t (&words)[4], uint32_t lane, Core core) {
#ifdef __CUDA_ARCH__
  asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(core(lane / kCoreRows)) + lane % kCoreRows * kCoreRowBytes)
               : "memory");
#else
  for (int i = 0; i < 4; ++i)
    words[i] = load_word(reinterpret_cast<const char*>(core(i)) + sizeof(uint32_t) * lane);
#endif
}

template <int kWidth>
TS_PORTABLE WeightFragment weight_fragment(NativeStage<kWidth>& stage, int strip, uint32_t lane) {
  const NativeRow own = native_row(strip, lane / 4, lane % 2);
  WeightFragment fragment = {.positions = load_word(&stage.positions.blocks[own.row][own.half][lane & 2]),
                             .scales = load_word(stage.scales.of(own))};
  load_cores(fragment.codes, lane,
             [&](uint32_t i) { return stage.codes.block(native_row(strip, 0, i % 2), i & 2); });
  return fragment;
}

template <int kWidth>
TS_PORTABLE TokenFragment token_fragment(NativeStage<kWidth>& stage, int group, uint32_t lane) {
  constexpr int kSlotGroups = kQuarterRows / kGroupRows;
  TokenFragment fragment = {
      .scales = load_word(stage.tokens[group % kSlotGroups].scales[lane / 4][group / kSlotGroups])};
  load_cores(fragment.codes, lane, [&](uint32_t block) { return stage.tokens[group].codes[block]; });
  return fragment;
}

}  // namespace tilesieve::moe
