// Every operator, compiled for one instruction set.
//
// A source file names that in TS_SIMD_TARGET before it includes this one.
#pragma once

#include "norm/cpu/blocked_row.h"
#include "norm/cpu/nearest_float16.h"
#include "norm/poly.h"
#include "norm/rms.h"
#include "runtime/halves.h"

#ifndef TS_SIMD_TARGET
#define TS_SIMD_TARGET
#endif

namespace tilesieve::norm::cpu {

template <int kBytes>
class SimdKernels {
 public:
  static constexpr int kVectorBytes = kBytes;

  static Kernels table(const char* instruction_set) { return {instruction_set, sweep, widen, narrow}; }

  [[gnu::noinline]] TS_SIMD_TARGET static void widen(ElementType type, const void* source, int64_t count,
                                                     float* target) {
    if (type == ElementType::kFloat16) {
      convert(static_cast<const Float16*>(source), count, target);
    } else {
      convert(static_cast<const BFloat16*>(source), count, target);
    }
  }

  [[gnu::noinline]] TS_SIMD_TARGET static void narrow(ElementType type, const float* source, int64_t count,
                                                      void* target) {
    if (type == ElementType::kFloat16) {
      convert(source, count, static_cast<Float16*>(target));
    } else {
      convert(source, count, static_cast<BFloat16*>(target));
    }
  }

 private:
  using BFloat16 = runtime::BFloat16;
  using Float16 = runtime::Float16;
  using Sweep = void (*)(ElementType element, const Params& params, RowRange rows);

  template <class From, class To>
  TS_SIMD_TARGET static void convert(const From* source, int64_t count, To* target) {
    for (int64_t i = 0; i < count; ++i) target[i] = static_cast<To>(source[i]);
  }

  // Only by being inlined here do the operator and the row get this instruction set.
  template <class Real, class Op, class Rounded = Real>
  [[gnu::flatten]] TS_SIMD_TARGET static void apply(ElementType element, const Params& params,
                                                    RowRange rows) {
    BlockBuffers buffers;
    for (int index = rows.begin; index < rows.end; ++index) {
      BlockedRow<SimdKernels, Real, Rounded, Op::kUses> row(params, index, element, buffers);
      Op(params, index).apply(row);
    }
  }

  template <class Real, bool kPartnered>
  static Sweep sweep_for(const Operator& op) {
    if (op.pass == Pass::kRmsForward) {
      using Op = RmsForward<Real, kPartnered>;
      if constexpr (kPartnered && std::is_same_v<Real, float>) {
        if (op.element == ElementType::kFloat16) return apply<Real, Op, NearestFloat16>;
        if (op.element == ElementType::kBFloat16) return apply<Real, Op, BFloat16>;
      }
      return apply<Real, Op>;
    }
    if (op.pass == Pass::kRmsBackward) {
      return op.learns ? apply<Real, RmsBackward<Real, kPartnered, true>>
                       : apply<Real, RmsBackward<Real, kPartnered, false>>;
    }
    if (op.pass == Pass::kPolyForward) {
      return op.clamped ? apply<Real, PolyForward<Real, Real, kPartnered, true>>
                        : apply<Real, PolyForward<Real, Real, kPartnered, false>>;
    }
    return op.clamped ? apply<Real, PolyBackward<Real, Real, kPartnered, true>>
                      : apply<Real, PolyBackward<Real, Real, kPartnered, false>>;
  }

  template <class Real>
  static Sweep sweep_for(const Operator& op) {
    return op.partnered ? sweep_for<Real, true>(op) : sweep_for<Real, false>(op);
  }

  static void sweep(const Operator& op, const Params& params, RowRange rows) {
    const Sweep chosen = op.element == ElementType::kFloat64 ? sweep_for<double>(op) : sweep_for<float>(op);
    chosen(op.element, params, rows);
  }
};

}  // namespace tilesieve::norm::cpu
