// An e4m3 product drops whatever is 2^-13 of the sum so far, which is all of a key's share after some
// thousands of keys. So its sums start afresh every few tiles, and are added up here in float32.
#pragma once

#include "common/accumulator.cuh"

namespace tilesieve {

// The totals of one of kThreads consecutive threads. They are kept in fours, of which registers have room for
// the first eight.
template <int kColumns, int kThreads>
class Totals {
  static constexpr int kQuads = kColumns / 8;
  static constexpr int kHeldQuads = lesser(kQuads, 8);

 public:
  using Overflow = float4[greater(kQuads - kHeldQuads, 1)][kThreads];

  TS_DEVICE explicit Totals(Overflow& shared) : shared_(shared) {}

  TS_DEVICE void clear() { empty_ = true; }

  TS_DEVICE void scale_rows(const float (&factors)[2]) {
    for (int row = 0; row < 2; ++row) factors_[row] *= factors[row];
  }

  TS_DEVICE void add(Accumulator<kColumns>& sums) {
    if (empty_) {
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) total(quad) = quads(sums)[quad];
    } else {
#pragma unroll
      for (int quad = kQuads - 1; quad >= 0; --quad) total(quad) = with_total(sums, quad);
    }
    factors_[0] = factors_[1] = 1;
    empty_ = false;
  }

  TS_DEVICE void add_to(Accumulator<kColumns>& sums) {
    if (empty_) return;
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) quads(sums)[quad] = with_total(sums, quad);
  }

 private:
  TS_DEVICE static float4* quads(Accumulator<kColumns>& sums) {
    return reinterpret_cast<float4*>(sums.values);
  }
  TS_DEVICE float4& total(int quad) {
    return quad < kHeldQuads ? held_[quad] : shared_[quad - kHeldQuads][threadIdx.x % kThreads];
  }

  TS_DEVICE float4 with_total(Accumulator<kColumns>& sums, int quad) {
    const auto [a, b, c, d] = quads(sums)[quad];
    const float4 old = total(quad);
    return {fmaf(old.x, factors_[0], a), fmaf(old.y, factors_[0], b), fmaf(old.z, factors_[1], c),
            fmaf(old.w, factors_[1], d)};
  }

  Overflow& shared_;
  float4 held_[kHeldQuads];
  float factors_[2] = {};  // not yet applied
  bool empty_;
};

}  // namespace tilesieve
