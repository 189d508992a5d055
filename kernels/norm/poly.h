// PolyNorm's two passes over a row, for any back end. Arrays run from the cube down, as the weights do.
#pragma once

#include "norm/row.h"

namespace tilesieve::norm {

// Of u, which is x times this. A norm does not notice, and the sixth powers of a million have room to add up.
inline constexpr float kPolyShrink = 1.0F / 16;

template <class Real>
struct Powers {
  Real cube;
  Real square;
  Real u;

  TS_PORTABLE explicit Powers(Real x) : u(x * kPolyShrink) {
    square = u * u;
    cube = square * u;
  }

  TS_PORTABLE Sums<Real, 3> squared() const { return {cube * cube, square * square, u * u}; }
  TS_PORTABLE Sums<Real, kPolyTerms> times(Real g) const { return {g * cube, g * square, g * u, g}; }
};

// One row's norm, once its statistics are known.
template <class Real>
struct Polynomial {
  Real scales[kPolyWeights];      // the inverse root mean square of each power
  Real coefficients[kPolyTerms];  // weight times scale, then the bias

  TS_PORTABLE Real at(Real u) const {
    return ((coefficients[0] * u + coefficients[1]) * u + coefficients[2]) * u + coefficients[3];
  }
};

// What both passes know of a row before they see it.
template <class Real, class Parameter, bool kGated, bool kClamped>
class PolyRow {
 protected:
  TS_PORTABLE PolyRow(const Params& params, int row) : params_(params), row_(row) {
    const int expert = params.routing.expert(row);
    has_expert_ = expert != Routing::kNoExpert;
    if (!has_expert_) return;
    const auto* weights = static_cast<const Parameter*>(params.weight) + int64_t{expert} * kPolyWeights;
#pragma unroll
    for (int i = 0; i < kPolyWeights; ++i) parameters_[i] = static_cast<Real>(weights[i]);
    parameters_[kPolyWeights] = static_cast<Real>(static_cast<const Parameter*>(params.bias)[expert]);
    if (params.scores != nullptr) score_ = static_cast<const Real*>(params.scores)[row];
  }

  TS_PORTABLE Real limit(Real value) const { return kClamped ? limited(value, bound_) : value; }
  TS_PORTABLE Powers<Real> powers(Cell<Real> cell) const { return Powers<Real>(limit(cell.x)); }
  TS_PORTABLE Real gate(Cell<Real> cell) const { return kGated ? limit(cell.partner) : 1; }

  // From sums that start with those of Powers::squared. The score is part of the coefficients.
  template <int kCount>
  TS_PORTABLE Polynomial<Real> polynomial(const Sums<Real, kCount>& sums) const {
    Polynomial<Real> found;
    auto eps = static_cast<Real>(params_.eps);
#pragma unroll
    for (int i = kPolyWeights - 1; i >= 0; --i) {
      eps *= kPolyShrink * kPolyShrink;
      found.scales[i] = inverse_root(sums[i] * inverse_width_ + eps);
      found.coefficients[i] = parameters_[i] * found.scales[i] * score_;
    }
    found.coefficients[kPolyWeights] = parameters_[kPolyWeights] * score_;
    return found;
  }

  const Params& params_;
  int row_;
  bool has_expert_;
  Real parameters_[kPolyTerms] = {};
  Real score_ = 1;
  Real bound_ = static_cast<Real>(params_.clamp);
  Real inverse_width_ = static_cast<Real>(params_.inverse_width);
};

template <class Real, class Parameter, bool kGated, bool kClamped>
class PolyForward : PolyRow<Real, Parameter, kGated, kClamped> {
 public:
  static constexpr Uses kUses = {.partner = kGated, .routing = true};

  TS_PORTABLE PolyForward(const Params& params, int row) : PolyForward::PolyRow(params, row) {}

  template <class Row>
  TS_PORTABLE void apply(Row& row) const {
    const auto norm =
        this->polynomial(row.sum([&](Cell<Real> cell) { return this->powers(cell).squared(); }));
    if (this->has_expert_) {
      row.write([&](Cell<Real> cell) {
        return Results<Real>{this->limit(norm.at(this->powers(cell).u) * this->gate(cell))};
      });
    } else if (this->params_.routing.write_zeros) {
      row.write([](Cell<Real>) { return Results<Real>{}; });
    }
  }
};

template <class Real, class Parameter, bool kGated, bool kClamped>
class PolyBackward : PolyRow<Real, Parameter, kGated, kClamped> {
 public:
  static constexpr Uses kUses = {.partner = kGated, .d_out = true, .partner_result = kGated, .routing = true};

  TS_PORTABLE PolyBackward(const Params& params, int row) : PolyBackward::PolyRow(params, row) {}

  template <class Row>
  TS_PORTABLE void apply(Row& row) const {
    const Statistics found = gather(row);
    if (row.leads()) write_terms(found);
    if (!this->has_expert_) {
      row.write([](Cell<Real>) { return Results<Real>{}; });
      return;
    }

    // Each power's gradient is slope * u^(p - 1) * (g - u^p * along). No product of three scales is formed,
    // since it would underflow.
    const Polynomial<Real>& norm = found.norm;
    Real slopes[kPolyWeights];
    Real along[kPolyWeights];
#pragma unroll
    for (int i = 0; i < kPolyWeights; ++i) {
      slopes[i] = norm.coefficients[i] * (static_cast<Real>(kPolyWeights - i) * kPolyShrink);
      along[i] = found.moments[i] * norm.scales[i] * this->inverse_width_ * norm.scales[i];
    }
    row.write([&](Cell<Real> cell) {
      const auto [cube, square, u] = this->powers(cell);
      const Real d_out = passed_d_out(cell, norm);
      const Real g = d_out * this->gate(cell);
      const Real d_x = (slopes[0] * u * (g - cube * along[0]) + slopes[1] * (g - square * along[1])) * u +
                       slopes[2] * (g - u * along[2]);
      return Results<Real>{passed(d_x, cell.x), passed(d_out * norm.at(u), cell.partner)};
    });
  }

 private:
  struct Statistics {
    Polynomial<Real> norm;
    Sums<Real, kPolyTerms> moments;  // of Powers::times(d_out * gate)
  };

  // Through the clamp of `value`.
  TS_PORTABLE Real passed(Real gradient, Real value) const {
    return !kClamped || is_within(value, this->bound_) ? gradient : 0;
  }

  TS_PORTABLE Real passed_d_out(Cell<Real> cell, const Polynomial<Real>& norm) const {
    return passed(cell.d_out, norm.at(this->powers(cell).u) * this->gate(cell));
  }

  // Only the result says which gradients pass its clamp, so with one the sums take two rounds.
  template <class Row>
  TS_PORTABLE Statistics gather(Row& row) const {
    if constexpr (kClamped) {
      const auto norm =
          this->polynomial(row.sum([&](Cell<Real> cell) { return this->powers(cell).squared(); }));
      return {norm, row.sum([&](Cell<Real> cell) {
                return this->powers(cell).times(passed_d_out(cell, norm) * this->gate(cell));
              })};
    } else {
      const auto sums = row.sum([&](Cell<Real> cell) {
        const auto squares = this->powers(cell).squared();
        const auto moments = this->powers(cell).times(cell.d_out * this->gate(cell));
        return Sums<Real, 7>{squares[0], squares[1], squares[2], moments[0],
                             moments[1], moments[2], moments[3]};
      });
      return {this->polynomial(sums), {sums[3], sums[4], sums[5], sums[6]}};
    }
  }

  TS_PORTABLE void write_terms(const Statistics& found) const {
    struct alignas(16) Terms {
      Real values[kPolyTerms];
    } terms = {};
    Real d_score = 0;
    if (this->has_expert_) {
#pragma unroll
      for (int i = 0; i < kPolyTerms; ++i) {
        const Real term = i < kPolyWeights ? found.moments[i] * found.norm.scales[i] : found.moments[i];
        terms.values[i] = term * this->score_;
        d_score += term * this->parameters_[i];
      }
    }
    if (this->params_.terms != nullptr) static_cast<Terms*>(this->params_.terms)[this->row_] = terms;
    if (this->params_.d_scores != nullptr) static_cast<Real*>(this->params_.d_scores)[this->row_] = d_score;
  }
};

}  // namespace tilesieve::norm
