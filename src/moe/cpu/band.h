// The inner loop of the CPU back end: one band of weights times a few tokens.
#pragma once

#include <array>
#include <span>

#include "moe/cpu/numbers.h"

namespace tilesieve::moe::cpu {

inline constexpr int kTileTokens = 32;  // share the work of decoding a weight
inline constexpr int kOctetPairs = kOctetColumns / 2;

// One step of one token. For each pair, its words are in the order of a twin's words of codes.
struct TokenStep {
  uint32_t words[kOctetPairs][kBlockOctets][kStepBlocks];  // two bfloat16, the even column in the low half
};

// Into a token's steps, from `column` on.
inline void store_block(TokenStep* token, int column, const Block& block) {
  const auto words = std::bit_cast<std::array<uint32_t, kBlockColumns / 2>>(block);
  TokenStep& step = token[column / kStepColumns];
  for (std::size_t i = 0; i < words.size(); ++i) {
    step.words[i % kOctetPairs][i / kOctetPairs][column % kStepColumns / kBlockColumns] = words[i];
  }
}

struct BandProduct {
  PackedMatrix weights;
  int expert;
  int band;                 // counted through all panels
  const TokenStep* tokens;  // [count][weights.steps], padded with zeros
  int count;                // at most kTileTokens
};

// For each token, the band's first 32 rows and its last.
using BandSums = std::array<std::array<std::array<float, kTwinDistance>, 2>, kTileTokens>;

struct BandKernel {
  const char* instruction_set;
  void (*multiply)(const BandProduct& product, BandSums& sums);
};

// Those that this processor runs, fastest first.
std::span<const BandKernel> supported_kernels();

#ifdef __x86_64__
BandKernel avx2_kernel();
BandKernel avx512_kernel();
#endif

}  // namespace tilesieve::moe::cpu
