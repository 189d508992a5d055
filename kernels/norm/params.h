// A checked call of a norm, as the operators see it on any device.
#pragma once

#include "common/divisor.h"

namespace tilesieve::norm {

// What is left of the leading axes once those that all tensors step through evenly are merged.
inline constexpr int kMostInnerAxes = 3;

struct InnerAxes {
  int count = 0;                  // besides the outermost
  Divisor sizes[kMostInnerAxes];  // from the innermost
};

// A tensor shaped like x. Strides count bytes.
struct RowTensor {
  char* data = nullptr;
  int64_t outer_stride = 0;
  int64_t inner_strides[kMostInnerAxes] = {};

  TS_PORTABLE char* row(const InnerAxes& axes, int index) const {
    int64_t offset = 0;
#pragma unroll 1
    for (int axis = 0; axis < axes.count; ++axis) {
      offset += index % axes.sizes[axis] * inner_strides[axis];
      index = index / axes.sizes[axis];
    }
    return data + offset + index * outer_stride;
  }
};

struct Integers {
  const void* data = nullptr;
  int count = 0;
  bool wide = false;

  TS_PORTABLE int64_t operator[](int index) const {
    return wide ? static_cast<const int64_t*>(data)[index] : static_cast<const int*>(data)[index];
  }
};

struct RowRange {
  int begin;
  int end;
};

// Which expert's parameters each row uses. Whatever the integers hold, the answers are in bounds.
struct Routing {
  static constexpr int kNoExpert = -1;
  enum class Kind : cuda::std::uint8_t { kShared, kSorted, kUnsorted };

  Kind kind = Kind::kShared;
  bool write_zeros = true;
  int experts = 1;
  int first_expert = 0;
  Integers offsets;
  Integers ids;
  Integers expert_map;
  bool mapped = false;

  // Quicker than `expert`, which a row's loads therefore need not wait for.
  TS_PORTABLE bool has_expert(int row) const {
    if (kind == Kind::kSorted) return offsets.count > 0 && row < offsets[offsets.count - 1];
    return expert(row) != kNoExpert;
  }

  TS_PORTABLE int expert(int row) const {
    if (kind == Kind::kShared) return 0;
    return kind == Kind::kSorted ? searched(row) : looked_up(row);
  }

  // Of sorted rows.
  TS_PORTABLE RowRange rows_of(int expert, int rows) const {
    const int group = expert - first_expert;
    if (group < 0 || group >= offsets.count) return {0, 0};
    const auto end_of = [&](int which) {
      return static_cast<int>(clamped<int64_t>(offsets[which], 0, rows));
    };
    return {group > 0 ? end_of(group - 1) : 0, end_of(group)};
  }

 private:
  TS_PORTABLE int searched(int row) const {
    if (offsets.count == 0 || row >= offsets[offsets.count - 1]) return kNoExpert;
    int group = 0;
    for (int left = offsets.count; left > 1; left -= left / 2) {
      if (row >= offsets[group + left / 2 - 1]) group += left / 2;
    }
    return first_expert + group;
  }

  TS_PORTABLE int looked_up(int row) const {
    int64_t id = ids[row];
    if (mapped) id = id >= 0 && id < expert_map.count ? expert_map[static_cast<int>(id)] : kNoExpert;
    return id >= 0 && id < experts ? static_cast<int>(id) : kNoExpert;
  }
};

// A row's shares of PolyNorm's parameter gradients: the three weights', then the bias's.
inline constexpr int kPolyWeights = 3;
inline constexpr int kPolyTerms = kPolyWeights + 1;

// Pointers that an operator has no use for are null.
struct Params {
  int rows = 0;
  int width = 0;
  InnerAxes axes;
  RowTensor x;
  RowTensor partner;  // the residual, the sum's gradient, or mul
  RowTensor d_out;
  RowTensor result;          // out or d_x
  RowTensor partner_result;  // the sum, or d_mul

  const void* weight = nullptr;
  const void* bias = nullptr;
  double eps = 0;
  double clamp = 0;
  double inverse_width = 0;
  Routing routing;

  // In the arithmetic's type.
  const void* scores = nullptr;
  void* d_scores = nullptr;
  void* terms = nullptr;  // scratch: PolyNorm's for each row, or RMSNorm's d_weight for each set of rows
};

}  // namespace tilesieve::norm
