// A region of a grid, with its positions numbered row by row.
#pragma once

#include "masks/boxes.h"

namespace tilesieve {

template <int kAxes>
class Span {
 public:
  TS_PORTABLE explicit Span(const Region<kAxes>& region) {
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      corner_.at[a] = region.along[a].begin;
      widths_[a] = region.along[a].end - region.along[a].begin;
    }
  }

  TS_PORTABLE int size() const {
    int size = 1;
#pragma unroll
    for (int a = 0; a < kAxes; ++a) size *= widths_[a];
    return size;
  }

  TS_PORTABLE Point<kAxes> point(uint32_t index) const {
    Point<kAxes> point{};
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const uint32_t width = widths_[a];
      point.at[a] = corner_.at[a] + static_cast<int>(a + 1 < kAxes ? index % width : index);
      index /= width;
    }
    return point;
  }

  // From the first position of `part` to its last.
  TS_PORTABLE Range run_of(const Region<kAxes>& part) const {
    int first = 0;
    int last = 0;
#pragma unroll
    for (int a = kAxes - 1; a >= 0; --a) {
      first = first * widths_[a] + part.along[a].begin - corner_.at[a];
      last = last * widths_[a] + part.along[a].end - 1 - corner_.at[a];
    }
    return {first, last + 1};
  }

 private:
  Point<kAxes> corner_{};
  int widths_[kAxes]{};
};

}  // namespace tilesieve
