// The vectorised steps of the CPU back end, compiled once for each instruction set.
//
// They work on a strip of 32 queries, which lie along the vector lanes: scores are stored [key][query]. A
// softmax then needs no reduction across lanes, one word of the mask covers one key, and K and V are only
// ever broadcast, so they are neither transposed nor padded.
#pragma once

#include <cstdint>
#include <span>

#include "runtime/element_type.h"

namespace tilesieve::attention::cpu {

inline constexpr int kStrip = 32;

// Rows of consecutive elements.
template <class T>
struct Matrix {
  T* data;
  std::int64_t pitch;

  T* operator[](std::int64_t row) const { return data + row * pitch; }
  Matrix from(std::int64_t row) const { return {(*this)[row], pitch}; }
};

// c = a b, or c += a b. Rows of b and c are used up to the next multiple of kStrip columns.
template <class T>
struct Product {
  Matrix<T> a;  // [rows][depth], or [depth][rows] if transposed
  bool transpose_a = false;
  Matrix<T> b;  // [depth][columns]
  Matrix<T> c;  // [rows][columns]
  int rows;
  int columns;
  int depth;
  bool accumulate = false;
};

// The scaled scores of a strip against some keys, before the cap and the mask.
template <class T>
struct Scores {
  T* values;  // [keys][kStrip]
  int keys;
  const std::uint32_t* hidden;  // for each key, a bit for each query that cannot see it; null if all can
  T softcap;                    // 0 if off
};

// Some tokens of one head of a tensor.
struct TokenRows {
  ElementType element;
  const void* data;
  std::int64_t token_stride;
  std::int64_t channel_stride;
  std::span<const int> tokens;  // -1 stands for zeros
  int channels;
};

// T is the arithmetic type: double for float64 tensors, float for the others.
template <class T>
struct Kernels {
  const char* instruction_set;

  // Row i becomes `factor` times token i, and then zeros up to a multiple of kStrip columns.
  void (*gather)(const TokenRows& source, T factor, Matrix<T> target);
  // target[i] = factor * source[i].
  void (*narrow)(ElementType element, const T* source, int count, T factor, void* target);

  void (*transpose)(Matrix<T> source, int rows, int columns, Matrix<T> target);
  void (*multiply)(const Product<T>& product);

  // One step of the online softmax. Turns scores into weights relative to the new `max`, adds them to `sum`,
  // and brings `sum` and out[value_size][kStrip] to that same reference.
  void (*softmax)(const Scores<T>& scores, T* max, T* sum, T* out, int value_size);

  // Turns scores into probabilities, and the probabilities' gradients into the scores'.
  void (*differentiate)(const Scores<T>& scores, const T* lse, const T* delta, T* gradients);
};

// Those that this processor runs, fastest first.
template <class T>
std::span<const Kernels<T>> supported_kernels();

template <class T>
Kernels<T> portable_kernels();
#ifdef __x86_64__
template <class T>
Kernels<T> avx2_kernels();
template <class T>
Kernels<T> avx512_kernels();
#endif

}  // namespace tilesieve::attention::cpu
