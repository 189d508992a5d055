// The steps of kernels.h, written once for every vector width.
#pragma once

#include "attention/cpu/kernels.h"
#include "attention/cpu/simd.h"
#include "runtime/halves.h"

namespace tilesieve::attention::cpu {

// Isa gives kVectorBytes, and kBlockRows: the height of the block of a product that stays in registers.
template <class Isa, class T>
class SimdKernels {
 public:
  static Kernels<T> table(const char* instruction_set) {
    return {instruction_set, gather, narrow, transpose, multiply, softmax, differentiate};
  }

 private:
  using BFloat16 = runtime::BFloat16;
  using Float16 = runtime::Float16;
  using V = Simd<Isa, T>;
  using Vector = typename V::Vector;
  static constexpr int kBlockColumns = 2 * V::kLanes;
  static_assert(kStrip % kBlockColumns == 0, "a strip is a whole number of register blocks");

  template <class Element>
  TS_SIMD_TARGET static void widen(const Element* source, std::int64_t stride, int count, T factor,
                                   T* __restrict target) {
    int first = 0;
    for (; stride == 1 && first + kStrip <= count; first += kStrip) {
      for (int i = 0; i < kStrip; ++i) target[first + i] = factor * static_cast<T>(source[first + i]);
    }
    if (first < count) clear_strip(target + (count - 1) / kStrip * kStrip);
    if (stride == 1) {
      for (int i = first; i < count; ++i) target[i] = factor * static_cast<T>(source[i]);
    } else {
      for (int i = 0; i < count; ++i) target[i] = factor * static_cast<T>(source[i * stride]);
    }
  }

  TS_SIMD_TARGET static void clear_strip(T* target) {
    for (int i = 0; i < kStrip; i += V::kLanes) V::store(target + i, Vector{});
  }

  template <class Element>
  TS_SIMD_TARGET static void gather_from(const TokenRows& source, T factor, Matrix<T> target) {
    const auto [element, data, token_stride, channel_stride, tokens, channels] = source;
    for (const int token : tokens) {
      if (token >= 0) {
        widen(static_cast<const Element*>(data) + token * token_stride, channel_stride, channels, factor,
              target[0]);
      } else {
        for (int first = 0; first < channels; first += kStrip) clear_strip(target[0] + first);
      }
      target = target.from(1);
    }
  }

  TS_SIMD_TARGET static void gather(const TokenRows& source, T factor, Matrix<T> target) {
    if constexpr (std::is_same_v<T, float>) {
      if (source.element == ElementType::kFloat16) return gather_from<Float16>(source, factor, target);
      if (source.element == ElementType::kBFloat16) return gather_from<BFloat16>(source, factor, target);
    }
    gather_from<T>(source, factor, target);
  }

  template <class Element>
  TS_SIMD_TARGET static void narrow_to(const T* __restrict source, int count, T factor, void* target) {
    for (int i = 0; i < count; ++i)
      static_cast<Element*>(target)[i] = static_cast<Element>(factor * source[i]);
  }

  TS_SIMD_TARGET static void narrow([[maybe_unused]] ElementType element, const T* source, int count,
                                    T factor, void* target) {
    if constexpr (std::is_same_v<T, float>) {
      if (element == ElementType::kFloat16) return narrow_to<Float16>(source, count, factor, target);
      if (element == ElementType::kBFloat16) return narrow_to<BFloat16>(source, count, factor, target);
    }
    narrow_to<T>(source, count, factor, target);
  }

  TS_SIMD_TARGET static void transpose(Matrix<T> source, int rows, int columns, Matrix<T> target) {
    const int square_rows = rows / V::kLanes * V::kLanes;
    const int square_columns = columns / V::kLanes * V::kLanes;
    for (int row = 0; row < square_rows; row += V::kLanes) {
      for (int column = 0; column < square_columns; column += V::kLanes) {
        V::transpose(source[row] + column, source.pitch, target[column] + row, target.pitch);
      }
    }
    for (int row = 0; row < rows; ++row) {
      for (int column = row < square_rows ? square_columns : 0; column < columns; ++column) {
        target[column][row] = source[row][column];
      }
    }
  }

  // Summing from zero and adding c last keeps the rounding error of long sums small.
  template <int kRows>
  TS_SIMD_TARGET static void multiply_block(const Product<T>& product, int row, int column) {
    const std::int64_t row_step = product.transpose_a ? 1 : product.a.pitch;
    const std::int64_t depth_step = product.transpose_a ? product.a.pitch : 1;
    const T* a = product.a.data + row * row_step;
    const Matrix<T> b = {product.b.data + column, product.b.pitch};
    const Matrix<T> c = {product.c[row] + column, product.c.pitch};
    const bool accumulate = product.accumulate;

    struct Sums {
      Vector left;
      Vector right;
    };
    std::array<Sums, kRows> sums{};
#pragma GCC unroll 2
    for (int step = 0; step < product.depth; ++step) {
      const Vector left = V::load(b[step]);
      const Vector right = V::load(b[step] + V::kLanes);
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        const T factor = a[i * row_step + step * depth_step];
        sums[i].left += factor * left;
        sums[i].right += factor * right;
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      V::store(c[i], accumulate ? sums[i].left + V::load(c[i]) : sums[i].left);
      V::store(c[i] + V::kLanes, accumulate ? sums[i].right + V::load(c[i] + V::kLanes) : sums[i].right);
    }
  }

  // Takes the rows from `row` on in blocks of kRows, and what is left in a lower block.
  template <int kRows>
  TS_SIMD_TARGET static void multiply_rows(const Product<T>& product, int row) {
    for (; row + kRows <= product.rows; row += kRows) {
      for (int column = 0; column < product.columns; column += kBlockColumns) {
        multiply_block<kRows>(product, row, column);
      }
    }
    if constexpr (kRows > 1) multiply_rows<kRows - 1>(product, row);
  }

  TS_SIMD_TARGET static void multiply(const Product<T>& product) {
    multiply_rows<Isa::kBlockRows>(product, 0);
  }

  TS_SIMD_TARGET static void softmax(const Scores<T>& strip, T* max, T* sum, T* out, int value_size) {
    const auto [values, keys, hidden, softcap] = strip;
    const T inverse_cap = softcap == 0 ? 0 : 1 / softcap;
    for (int query = 0; query < kStrip; query += V::kLanes) {
      const Matrix<T> scores = {values + query, kStrip};
      const auto lane_bits = V::lane_bits(query);
      const Vector old_max = V::load(max + query);

      Vector new_max = old_max;
      for (int key = 0; key < keys; ++key) {
        Vector score = V::load(scores[key]);
        if (softcap != 0) score = softcap * V::tanh(score * inverse_cap);
        if (hidden != nullptr) score = V::hide(score, lane_bits, hidden[key]);
        V::store(scores[key], score);
        new_max = V::max(new_max, score);
      }
      V::store(max + query, new_max);

      // A query that has seen nothing yet would subtract one infinity from another.
      const Vector reference = new_max == -V::kInfinity ? Vector{} : new_max;
      Vector added{};
      for (int key = 0; key < keys; ++key) {
        const Vector weight = V::exp(V::load(scores[key]) - reference);
        V::store(scores[key], weight);
        added += weight;
      }

      const Vector decay = V::exp(old_max - reference);
      V::store(sum + query, V::load(sum + query) * decay + added);
      const Matrix<T> outputs = {out + query, kStrip};
      for (int channel = 0; channel < value_size; ++channel) {
        V::store(outputs[channel], V::load(outputs[channel]) * decay);
      }
    }
  }

  TS_SIMD_TARGET static void differentiate(const Scores<T>& strip, const T* lse, const T* delta,
                                           T* gradients) {
    const auto [values, keys, hidden, softcap] = strip;
    const T inverse_cap = softcap == 0 ? 0 : 1 / softcap;
    for (int query = 0; query < kStrip; query += V::kLanes) {
      const Matrix<T> scores = {values + query, kStrip};
      const Matrix<T> d_scores = {gradients + query, kStrip};
      const auto lane_bits = V::lane_bits(query);
      const Vector row_lse = V::load(lse + query);
      const Vector reference = row_lse == -V::kInfinity ? Vector{} : row_lse;
      const Vector row_delta = V::load(delta + query);

      for (int key = 0; key < keys; ++key) {
        Vector score = V::load(scores[key]);
        Vector gradient = V::load(d_scores[key]) - row_delta;
        if (softcap != 0) {
          const Vector tanh = V::tanh(score * inverse_cap);
          score = softcap * tanh;
          gradient *= 1 - tanh * tanh;
        }
        if (hidden != nullptr) score = V::hide(score, lane_bits, hidden[key]);
        const Vector probability = V::exp(score - reference);
        V::store(scores[key], probability);
        V::store(d_scores[key], probability * gradient);
      }
    }
  }
};

}  // namespace tilesieve::attention::cpu
