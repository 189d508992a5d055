// The CPU's Row: plain loops over blocks of columns, which the compiler vectorises.
//
// Blocks of 16-bit tensors pass through buffers, so one instance of an operator serves three dtypes.
#pragma once

#include <algorithm>
#include <type_traits>

#include "norm/cpu/kernels.h"
#include "norm/row.h"

namespace tilesieve::norm::cpu {

inline constexpr int kBlockColumns = 1024;

struct alignas(64) BlockBuffers {
  float x[kBlockColumns];
  float partner[kBlockColumns];
  float d_out[kBlockColumns];
  float result[kBlockColumns];
  float partner_result[kBlockColumns];
};

// Simd has kVectorBytes, `widen` and `narrow`. Only `rounded` looks at Rounded.
template <class Simd, class Real, class Rounded, Uses kUses>
class BlockedRow {
 public:
  BlockedRow(const Params& params, int row, ElementType element, BlockBuffers& buffers)
      : params_(params),
        buffers_(buffers),
        element_(element),
        readable_(!kUses.routing || params.routing.has_expert(row)),
        x_(params.x.row(params.axes, row)),
        partner_(kUses.partner ? params.partner.row(params.axes, row) : nullptr),
        d_out_(kUses.d_out ? params.d_out.row(params.axes, row) : nullptr),
        result_(params.result.row(params.axes, row)),
        partner_result_(kUses.partner_result ? params.partner_result.row(params.axes, row) : nullptr) {}

  static Real rounded(Real value) { return static_cast<Real>(Rounded(value)); }
  static bool leads() { return true; }

  // Blocks are added up in double, so the error does not grow with the width.
  template <class Terms>
  auto sum(Terms terms) {
    using Found = std::invoke_result_t<Terms, Cell<Real>>;
    double totals[Found::kCount] = {};
    for (int first = 0; readable_ && first < params_.width; first += kBlockColumns) {
      const Found sums = sum_block(load(first), terms);
      for (int i = 0; i < Found::kCount; ++i) totals[i] += sums[i];
    }
    Found found;
    for (int i = 0; i < Found::kCount; ++i) found[i] = static_cast<Real>(totals[i]);
    return found;
  }

  template <class Compute>
  void write(Compute compute) {
    for (int first = 0; first < params_.width; first += kBlockColumns) {
      const Block block = load(first);
      Real* result = place(result_, first, buffers_.result);
      Real* partner_result = nullptr;
      Real* column_sums = nullptr;
      if constexpr (kUses.partner_result)
        partner_result = place(partner_result_, first, buffers_.partner_result);
      if constexpr (kUses.column_sums) column_sums = static_cast<Real*>(params_.terms) + first;
#pragma GCC ivdep
      for (int column = 0; column < block.columns; ++column) {
        const Results<Real> results = compute(block[column]);
        result[column] = results.result;
        if constexpr (kUses.partner_result) partner_result[column] = results.partner_result;
        if constexpr (kUses.column_sums) column_sums[column] += results.d_weight;
      }
      if (!buffered()) continue;
      Simd::narrow(element_, buffers_.result, block.columns, narrow_at(result_, first));
      if constexpr (kUses.partner_result)
        Simd::narrow(element_, buffers_.partner_result, block.columns, narrow_at(partner_result_, first));
    }
  }

 private:
  static constexpr int kVectorLanes = Simd::kVectorBytes / sizeof(Real);

  struct Block {
    int columns;
    const Real* x;
    const Real* partner;
    const Real* d_out;
    const Real* weight;

    Cell<Real> operator[](int column) const {
      return {x[column], kUses.partner ? partner[column] : 0, kUses.d_out ? d_out[column] : 0,
              kUses.column_weights ? weight[column] : 0};
    }
  };

  bool buffered() const { return std::is_same_v<Real, float> && is_narrow(element_); }
  static char* narrow_at(char* row, int column) { return row + column * sizeof(uint16_t); }

  // Where the arithmetic finds or leaves a block.
  Real* place(char* row, int first, float* buffer) const {
    return buffered() ? reinterpret_cast<Real*>(buffer) : reinterpret_cast<Real*>(row) + first;
  }

  // A row of one block is widened only once.
  Block load(int first) {
    Block block = {.columns = std::min(params_.width - first, kBlockColumns)};
    const bool widens = buffered() && readable_ && first != held_;
    held_ = first;
    const auto fetch = [&](char* row, float* buffer) {
      if (widens) Simd::widen(element_, narrow_at(row, first), block.columns, buffer);
      return place(row, first, buffer);
    };
    block.x = fetch(x_, buffers_.x);
    if constexpr (kUses.partner) block.partner = fetch(partner_, buffers_.partner);
    if constexpr (kUses.d_out) block.d_out = fetch(d_out_, buffers_.d_out);
    if constexpr (kUses.column_weights) block.weight = static_cast<const Real*>(params_.weight) + first;
    return block;
  }

  // The compiler may not reorder a sum, so each lane has its own.
  template <class Terms, class Found = std::invoke_result_t<Terms, Cell<Real>>>
  static Found sum_block(const Block& block, Terms terms) {
    constexpr int kLanes = (Found::kCount <= 2 ? 2 : 1) * kVectorLanes;  // few sums would wait on each other
    Real lane_sums[Found::kCount][kLanes] = {};
    int column = 0;
    for (; column + kLanes <= block.columns; column += kLanes) {
#pragma GCC unroll 2
      for (int lane = 0; lane < kLanes; ++lane) {
        const Found found = terms(block[column + lane]);
        for (int i = 0; i < Found::kCount; ++i) lane_sums[i][lane] += found[i];
      }
    }
    Found sums;
    for (int i = 0; i < Found::kCount; ++i) sums[i] = folded<kLanes>(lane_sums[i]);
    for (; column < block.columns; ++column) sums += terms(block[column]);
    return sums;
  }

  template <int kCount>
  static Real folded(const Real (&values)[kCount]) {
    if constexpr (kCount == 1) {
      return values[0];
    } else {
      Real halved[kCount / 2];
#pragma GCC unroll 1
      for (int i = 0; i < kCount / 2; ++i) halved[i] = values[i] + values[i + kCount / 2];
      return folded(halved);
    }
  }

  const Params& params_;
  BlockBuffers& buffers_;
  ElementType element_;
  bool readable_;
  int held_ = -1;  // the first column in the buffers
  char* x_;
  char* partner_;
  char* d_out_;
  char* result_;
  char* partner_result_;
};

}  // namespace tilesieve::norm::cpu
