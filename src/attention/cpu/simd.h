// Vector arithmetic in the compiler's vector extensions.
//
// A source file names its instruction set in TS_SIMD_TARGET before it includes this one.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numbers>
#include <type_traits>
#include <utility>

#ifndef TS_SIMD_TARGET
#define TS_SIMD_TARGET
#endif

namespace tilesieve::attention::cpu {

template <class Isa, class T>
class Simd {
  static constexpr bool kSingle = std::is_same_v<T, float>;
  using Word = std::conditional_t<kSingle, std::uint32_t, std::uint64_t>;

 public:
  static constexpr int kLanes = Isa::kVectorBytes / sizeof(T);
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();
  using Vector [[gnu::vector_size(Isa::kVectorBytes)]] = T;
  using Words [[gnu::vector_size(Isa::kVectorBytes)]] = Word;

  TS_SIMD_TARGET static Vector load(const T* source) {
    Vector vector;
    std::memcpy(&vector, source, sizeof vector);
    return vector;
  }
  TS_SIMD_TARGET static void store(T* target, Vector vector) { std::memcpy(target, &vector, sizeof vector); }
  TS_SIMD_TARGET static Vector splat(T value) { return value - Vector{}; }
  TS_SIMD_TARGET static Vector max(Vector a, Vector b) { return a > b ? a : b; }

  // Of a square of kLanes rows. Each round moves one bit from the row's number to the lane's.
  TS_SIMD_TARGET static void transpose(const T* source, std::int64_t source_pitch, T* target,
                                       std::int64_t target_pitch) {
    constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();
    Vector rows[kLanes];
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) rows[row] = load(source + row * source_pitch);
#pragma GCC unroll 4
    for (int moved = 1; moved < kLanes; moved *= 2) {
      Vector before[kLanes];
      std::memcpy(before, rows, sizeof rows);
#pragma GCC unroll 8
      for (int row = 0; row < kLanes; row += 2) {
        rows[row] = interleave<0>(before[row / 2], before[(row + kLanes) / 2], kEachLane);
        rows[row + 1] = interleave<kLanes / 2>(before[row / 2], before[(row + kLanes) / 2], kEachLane);
      }
    }
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) store(target + row * target_pitch, rows[row]);
  }

  // Lane i holds bit first + i.
  TS_SIMD_TARGET static Words lane_bits(int first) {
    Words bits{};
    for (int lane = 0; lane < kLanes; ++lane) bits[lane] = Word{1} << (first + lane);
    return bits;
  }

  // Minus infinity in the lanes whose bit is set in `hidden`.
  TS_SIMD_TARGET static Vector hide(Vector x, Words lane_bits, Word hidden) {
    return (lane_bits & hidden) == 0 ? x : splat(-kInfinity);
  }

  // For x up to about 0. Negligible results become 0, because subnormal products are slow.
  TS_SIMD_TARGET static Vector exp(Vector x) {
    const Exponential e = split_exponential(x);
    return x < kNegligible ? Vector{} : e.power * e.excess + e.power;
  }

  // From e^(-2|x|) - 1, which keeps its relative accuracy near 0.
  TS_SIMD_TARGET static Vector tanh(Vector x) {
    const Exponential e = split_exponential(max(splat(kNegligible), x < 0 ? x + x : -x - x));
    const Vector expm1 = e.power * e.excess + (e.power - 1);
    const Vector negative = expm1 / (expm1 + 2);
    return x < 0 ? negative : -negative;
  }

 private:
  static constexpr T kNegligible = kSingle ? -64 : -512;
  static constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;
  static constexpr int kExponentBias = std::numeric_limits<T>::max_exponent - 1;

  // 1 / (i + 1)!. The first term left out is below the rounding error for |r| <= ln(2) / 2.
  static constexpr auto kTaylor = [] {
    std::array<T, kSingle ? 7 : 13> terms{};
    double factorial = 1;
    for (std::size_t i = 0; i < terms.size(); ++i) {
      factorial *= static_cast<double>(i + 1);
      terms[i] = static_cast<T>(1 / factorial);
    }
    return terms;
  }();

  // The lanes of `a` and `b` in turn, from kFirst on.
  template <int kFirst, int... kLane>
  TS_SIMD_TARGET static Vector interleave(Vector a, Vector b,
                                          std::integer_sequence<int, kLane...> /*lanes*/) {
    return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
  }

  // e^x = power * (1 + excess), where power is 2^n and excess is e^r - 1 for r = x - n ln(2).
  struct Exponential {
    Vector power;
    Vector excess;
  };

  TS_SIMD_TARGET static Exponential split_exponential(Vector x) {
    // Adding this rounds to an integer, and leaves it, biased, in the low bits.
    constexpr T kShift = static_cast<T>((Word{3} << (kFractionBits - 1)) + kExponentBias);
    // The first part of ln(2) is so short that its product with n is exact.
    constexpr auto kLn2High = static_cast<T>(0x1.62e4p-1);  // NOLINT(modernize-use-std-numbers)
    constexpr auto kLn2Low = static_cast<T>(1.4286068203094172321e-6);

    const Vector shifted = x * std::numbers::log2e_v<T> + kShift;
    const Vector n = shifted - kShift;
    const Vector r = x - n * kLn2High - n * kLn2Low;
    Vector series = splat(kTaylor.back());
#pragma GCC unroll 16
    for (std::size_t i = kTaylor.size() - 1; i > 0; --i) series = series * r + kTaylor[i - 1];
    return {__builtin_bit_cast(Vector, __builtin_bit_cast(Words, shifted) << kFractionBits), series * r};
  }
};

}  // namespace tilesieve::attention::cpu
