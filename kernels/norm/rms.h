// RMSNorm's two passes over a row, for any back end.
#pragma once

#include "norm/row.h"

namespace tilesieve::norm {

template <class Real, bool kAdds>
class RmsForward {
 public:
  static constexpr Uses kUses = {.partner = kAdds, .partner_result = kAdds, .column_weights = true};

  TS_PORTABLE RmsForward(const Params& params, int /*row*/)
      : eps_(static_cast<Real>(params.eps)), inverse_width_(static_cast<Real>(params.inverse_width)) {}

  template <class Row>
  TS_PORTABLE void apply(Row& row) const {
    const auto hidden = [](Cell<Real> cell) { return kAdds ? Row::rounded(cell.x + cell.partner) : cell.x; };
    const auto squares = row.sum([&](Cell<Real> cell) { return Sums<Real, 1>{hidden(cell) * hidden(cell)}; });
    const Real scale = inverse_root(squares[0] * inverse_width_ + eps_);
    row.write(
        [&](Cell<Real> cell) { return Results<Real>{hidden(cell) * scale * cell.weight, hidden(cell)}; });
  }

 private:
  Real eps_;
  Real inverse_width_;
};

// The scale is worked out again: that costs no traffic, and the forward pass then has nothing to save.
template <class Real, bool kAdds, bool kLearns>
class RmsBackward {
 public:
  static constexpr Uses kUses = {
      .partner = kAdds, .d_out = true, .column_weights = true, .column_sums = kLearns};

  TS_PORTABLE RmsBackward(const Params& params, int /*row*/)
      : eps_(static_cast<Real>(params.eps)), inverse_width_(static_cast<Real>(params.inverse_width)) {}

  template <class Row>
  TS_PORTABLE void apply(Row& row) const {
    const auto sums = row.sum(
        [](Cell<Real> cell) { return Sums<Real, 2>{cell.x * cell.x, cell.d_out * cell.weight * cell.x}; });
    const Real scale = inverse_root(sums[0] * inverse_width_ + eps_);
    const Real projection = sums[1] * inverse_width_ * scale;
    row.write([&](Cell<Real> cell) {
      const Real normed = cell.x * scale;
      const Real d_x = scale * (cell.d_out * cell.weight - normed * projection);
      return Results<Real>{.result = kAdds ? d_x + cell.partner : d_x, .d_weight = cell.d_out * normed};
    });
  }

 private:
  Real eps_;
  Real inverse_width_;
};

}  // namespace tilesieve::norm
