// What stands between an operator and a back end.
//
// An operator is made for one row, from the Params and the row's index, while the row may still be on its
// way. Its `apply` then gets a Row, of a type that the back end chooses, with these members:
//
//   sum(f)      adds up f(cell), a Sums, over the row. Cells past the row's end, if any, are zeros.
//   write(f)    stores f(cell), a Results, for each cell. It comes last, and once at most.
//   rounded(v)  v as the tensors' dtype would hold it
//   leads()     true in one of the threads that share the row
//
// All rows must make the same calls of `sum`. The cells of a row that has no expert hold anything.
#pragma once

#ifndef __CUDACC__
#include <cmath>
#endif

#include "norm/params.h"

namespace tilesieve::norm {

// Which tensors an operator uses besides x and the result.
struct Uses {
  bool partner = false;
  bool d_out = false;
  bool partner_result = false;
  bool column_weights = false;  // Params::weight has one for each column; ones if it is null
  bool column_sums = false;     // Results::d_weight is summed over the rows
  bool routing = false;

  TS_PORTABLE constexpr int inputs() const { return 1 + (partner ? 1 : 0) + (d_out ? 1 : 0); }
};

// One column of one row.
template <class Real>
struct Cell {
  Real x;
  Real partner;
  Real d_out;
  Real weight;
};

template <class Real>
struct Results {
  Real result;
  Real partner_result;
  Real d_weight;
};

template <class Real, int kSumCount>
struct Sums {
  static constexpr int kCount = kSumCount;
  Real values[kCount];

  TS_PORTABLE Real& operator[](int index) { return values[index]; }
  TS_PORTABLE Real operator[](int index) const { return values[index]; }

  TS_PORTABLE void operator+=(const Sums& other) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] += other[i];
  }
};

template <class Real>
TS_PORTABLE Real inverse_root(Real value) {
#ifdef __CUDA_ARCH__
  return rsqrtf(value);
#else
  return 1 / std::sqrt(value);
#endif
}

// Keeps NaN, as torch.clamp does.
template <class Real>
TS_PORTABLE Real limited(Real value, Real bound) {
#if __CUDA_ARCH__ >= 860
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
  return value;
#else
  return clamped(value, -bound, bound);
#endif
}

template <class Real>
TS_PORTABLE bool is_within(Real value, Real bound) {
#ifdef __CUDA_ARCH__
  return fabsf(value) <= bound;
#else
  return std::abs(value) <= bound;
#endif
}

}  // namespace tilesieve::norm
