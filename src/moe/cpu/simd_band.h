// The product of band.h, written once for every vector width. A source file names its instruction set in
// TS_SIMD_TARGET before it includes this one.
//
// A lane has one word of a twin's codes, that is one octet of both rows. The lanes expand their octets to
// dense weights in registers, and every token of the tile then needs only loads and multiply-adds.
#pragma once

#include <cstring>
#include <utility>

#include "moe/cpu/band.h"

#ifndef TS_SIMD_TARGET
#define TS_SIMD_TARGET
#endif

namespace tilesieve::moe::cpu {

template <class T, int kBytes>
struct VectorOf {
  using Type [[gnu::vector_size(kBytes)]] = T;
};

template <int kVectorBytes>
class SimdBand {
 public:
  TS_SIMD_TARGET static void multiply(const BandProduct& product, BandSums& out) {
    const auto [matrix, expert, band, steps, count] = product;
    Floats sums[kBandTwins * kTileTokens][2];  // [twin][count][side]
    std::memset(sums, 0, sizeof sums[0] * kBandTwins * count);

    for (int step = 0; step < matrix.steps; ++step) {
      Octets tokens[kTileTokens][kParts];
      for (int token = 0; token < count; ++token) widen(steps[token * matrix.steps + step], tokens[token]);
      const int64_t tile = matrix.index(expert, band / kPanelBands, step);
      const int64_t ahead = tile + lesser(kStepsAhead, matrix.steps - 1 - step);
      for (int i = 0; i < kBandTwins; ++i) {
        const int strip = band % kPanelBands * kBandStrips + i / kStripTwins;
        const int twin = i % kStripTwins;
        __builtin_prefetch(matrix.codes[ahead].words[strip][twin]);
        __builtin_prefetch(matrix.positions[ahead].words[strip][twin]);
        __builtin_prefetch(matrix.scales[ahead].words[strip][twin]);
        multiply_twin(matrix, tile, strip, twin, tokens, count, &sums[i * count]);
      }
    }

    for (int i = 0; i < kBandTwins; ++i) {
      for (int token = 0; token < count; ++token) {
        for (int side = 0; side < 2; ++side) out[token][side][i] = total(sums[i * count + token][side]);
      }
    }
  }

 private:
  static constexpr int kBandTwins = kBandStrips * kStripTwins;
  static constexpr int kLanes = kVectorBytes / 4;
  static constexpr int kParts = kBlockOctets * kStepBlocks / kLanes;  // vectors in a twin's step
  static constexpr int kStepsAhead = 2;                               // of prefetching
  static constexpr auto kEachLane = std::make_index_sequence<kLanes>();

  using Floats = typename VectorOf<float, kVectorBytes>::Type;
  using Words = typename VectorOf<uint32_t, kVectorBytes>::Type;
  using Halves = typename VectorOf<std::int16_t, kVectorBytes>::Type;
  using Quad = VectorOf<uint32_t, 16>::Type;

  struct Octets {
    Floats columns[kOctetColumns];
  };

  template <class Vector>
  TS_SIMD_TARGET static Vector load(const void* source) {
    Vector vector;
    std::memcpy(&vector, source, sizeof vector);
    return vector;
  }

  TS_SIMD_TARGET static Floats low_halves(Words words) { return __builtin_bit_cast(Floats, words << 16); }
  TS_SIMD_TARGET static Floats high_halves(Words words) {
    return __builtin_bit_cast(Floats, words & ~0xffffU);
  }

  // Each lane gets the word of its block.
  template <std::size_t... kLane>
  TS_SIMD_TARGET static Words by_block(Quad words, std::index_sequence<kLane...> /*lanes*/) {
    return Words{words[kLane % kStepBlocks]...};
  }

  // The lowest bit of each lane's nibble of positions, for side 0 in part 0.
  template <std::size_t... kLane>
  TS_SIMD_TARGET static Words nibble_units(std::index_sequence<kLane...> /*lanes*/) {
    return Words{1U << 4 * (kLane / kStepBlocks)...};
  }

  // Both halves' codes as bfloat16 numbers. Multiplying by 2^126 would meet a subnormal, which processors are
  // slow at or flush, so the exponent is added instead: none to 0, and half a unit less to 0.5.
  TS_SIMD_TARGET static Words code_values(Words codes, int field) {
    Words tiny;
    for (int lane = 0; lane < kLanes; ++lane) tiny[lane] = code_field(codes[lane], field);
    const auto halves = __builtin_bit_cast(Halves, tiny);
    const Halves size = halves & 0x01c0;
    const Halves capped = size < 0x80 ? size : 0x80;  // apart, or GCC's UBSan checks the uncapped product
    const Halves offset = capped * 251;
    return __builtin_bit_cast(Words, halves + (offset < 126 << 7 ? offset : 126 << 7));
  }

  TS_SIMD_TARGET static Octets dense_weights(Words codes, Words positions, Words unit, Floats scale,
                                             int side) {
    const Words first = positions & unit * 3;
    const Words second = positions & unit * 12;
    Octets weights;
#pragma GCC unroll 2
    for (int odd = 0; odd < 2; ++odd) {
      const Words values = code_values(codes, side + 2 * odd);
      const Floats a = low_halves(values) * scale;
      const Floats b = high_halves(values) * scale;
      const Floats b_in_pair_1 = second == unit * 4 ? b : 0;
      const Floats b_in_pair_2 = second == unit * 8 ? b : 0;
      weights.columns[odd] = first == 0 ? a : 0;
      weights.columns[2 + odd] = first == unit ? a : b_in_pair_1;
      weights.columns[4 + odd] = first == unit * 2 ? a : b_in_pair_2;
      weights.columns[6 + odd] = second == unit * 12 ? b : 0;
    }
    return weights;
  }

  TS_SIMD_TARGET static void widen(const TokenStep& step, Octets (&parts)[kParts]) {
    for (int part = 0; part < kParts; ++part) {
      for (int pair = 0; pair < kOctetPairs; ++pair) {
        const auto words = load<Words>(step.words[pair][part * kLanes / kStepBlocks]);
        parts[part].columns[2 * pair] = low_halves(words);
        parts[part].columns[2 * pair + 1] = high_halves(words);
      }
    }
  }

  // Adds one step of one twin to sums[token][side].
  TS_SIMD_TARGET static void multiply_twin(const PackedMatrix& matrix, int64_t tile, int strip, int twin,
                                           const Octets (*tokens)[kParts], int count, Floats (*sums)[2]) {
    const auto stored = load<Quad>(matrix.positions[tile].words[strip][twin]);
    const Words positions = by_block(__builtin_shufflevector(stored, stored, 0, 2, 1, 3), kEachLane);
    const auto [low, high] = matrix.scales[tile].words[strip][twin];
    // Without the 2^119. A zero scale becomes a tiny one, over zero codes.
    const Quad pairs = {scale_pair(low, 0), scale_pair(low, 1), scale_pair(high, 2), scale_pair(high, 3)};
    const Words scales = by_block(pairs, kEachLane) - (119 << 7) * 0x10001;

#pragma GCC unroll 4
    for (int part = 0; part < kParts; ++part) {
      const auto codes = load<Words>(matrix.codes[tile].words[strip][twin][part * kLanes / kStepBlocks]);
      const Words unit = nibble_units(kEachLane) << part * kLanes;
      const Octets upper = dense_weights(codes, positions, unit, low_halves(scales), 0);
      const Octets lower = dense_weights(codes, positions >> 16, unit, high_halves(scales), 1);
      for (int token = 0; token < count; ++token) {
        auto [upper_sum, lower_sum] = sums[token];
#pragma GCC unroll 8
        for (int column = 0; column < kOctetColumns; ++column) {
          upper_sum += upper.columns[column] * tokens[token][part].columns[column];
          lower_sum += lower.columns[column] * tokens[token][part].columns[column];
        }
        sums[token][0] = upper_sum;
        sums[token][1] = lower_sum;
      }
    }
  }

  TS_SIMD_TARGET static float total(Floats lanes) {
    using Four = VectorOf<float, 16>::Type;
    Four quarters[kLanes / 4];
    std::memcpy(quarters, &lanes, sizeof lanes);
    Four sum = quarters[0];
    for (int i = 1; i < kLanes / 4; ++i) sum += quarters[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
  }
};

}  // namespace tilesieve::moe::cpu
