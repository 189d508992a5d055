// Tiles that are boxes of a grid. A box lies within one dilation group of each axis.
#pragma once

#include "masks/window.h"

namespace tilesieve {

enum class Side : cuda::std::uint8_t { kQueries, kKeys };

// A position, counted within its dilation groups.
template <int kAxes>
struct Point {
  int at[kAxes];

  // For an axis that is not known at compile time, which would move `at` out of registers.
  TS_PORTABLE int operator[](int axis) const {
    int chosen = at[0];
#pragma unroll
    for (int a = 1; a < kAxes; ++a) chosen = a == axis ? at[a] : chosen;
    return chosen;
  }
};

template <int kAxes>
struct Region {
  Range along[kAxes];
};

// One dilation group of each axis: a grid of its own, whose windows have no gaps.
template <int kAxes>
class Subgrid {
 public:
  // Subgrids are numbered row by row.
  TS_PORTABLE Subgrid(const Neighborhood& grid, int number) : grid_(grid) {
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      groups_[a] = a + 1 < kAxes ? number % grid.axes[a].dilation : number;
      number = number / grid.axes[a].dilation;
    }
  }

  TS_PORTABLE int group(int a) const { return groups_[a]; }
  TS_PORTABLE int length(int a) const { return grid_.axes[a].group_length(groups_[a]); }

  TS_PORTABLE bool holds(const Point<kAxes>& point) const {
    bool inside = true;
#pragma unroll
    for (int a = 0; a < kAxes; ++a) inside &= point.at[a] < length(a);
    return inside;
  }

  TS_PORTABLE int token(const Point<kAxes>& point) const {
    int token = 0;
#pragma unroll
    for (int a = kAxes - 1; a >= 0; --a) {
      token = token * grid_.axes[a].length + point.at[a] * grid_.axes[a].dilation + groups_[a];
    }
    return token;
  }

  // The other side's positions that one of kSide meets. A position past the end counts as the last.
  template <Side kSide>
  TS_PORTABLE Region<kAxes> reach(const Point<kAxes>& point) const {
    Region<kAxes> region;
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const WindowAxis& axis = grid_.axes[a];
      const int at = lesser(point.at[a], length(a) - 1);
      region.along[a] =
          kSide == Side::kQueries ? axis.keys_of(at, length(a)) : axis.queries_of(at, length(a));
    }
    return region;
  }

  // What a box reaches with any of its positions, and with all of them.
  struct BoxReach {
    Region<kAxes> any;
    Region<kAxes> all;
  };

  template <Side kSide>
  TS_PORTABLE BoxReach reach(const Point<kAxes>& first, const Point<kAxes>& last) const {
    const Region<kAxes> low = reach<kSide>(first);
    const Region<kAxes> high = reach<kSide>(last);
    BoxReach box;
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      box.any.along[a] = {low.along[a].begin, high.along[a].end};
      box.all.along[a] = {high.along[a].begin, low.along[a].end};
    }
    return box;
  }

 private:
  const Neighborhood& grid_;
  int groups_[kAxes];
};

// How one side of attention is cut into boxes. Extents are powers of two, and slots run row by row, so each
// axis has a field of bits in a slot's number. Tiles are numbered row by row within a subgrid.
struct Boxes {
  struct Axis {
    int extent;
    int shift;        // of its field
    uint32_t repeat;  // a bit at each slot below 32 where its field and the faster ones are 0
    // Between the origins of neighbouring tiles, as a power of two. That is the extent, or 1 for boxes that
    // float: a tile then starts at every position, and a list picks some that do not overlap.
    int step_shift;
    Divisor tiles;
    int field = (extent - 1) << shift;  // its bits

    TS_PORTABLE int period() const { return extent << shift; }

    // The values of this field and the faster ones that put a slot in the range.
    TS_PORTABLE Range slots_of(Range range, int origin) const {
      return {clamped(range.begin - origin, 0, extent) << shift, clamped(range.end - origin, 0, extent)
                                                                     << shift};
    }
  };

  Axis axes[kGridAxes];
  Divisor per_subgrid;
  int count;

  template <int kAxes>
  TS_PORTABLE Point<kAxes> origin(int tile) const {
    Point<kAxes> point;
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      point.at[a] = tile % axes[a].tiles << axes[a].step_shift;
      tile = tile / axes[a].tiles;
    }
    return point;
  }

  template <int kAxes>
  TS_PORTABLE Point<kAxes> position(Point<kAxes> origin, int slot) const {
#pragma unroll
    for (int a = 0; a < kAxes; ++a) origin.at[a] += slot >> axes[a].shift & (axes[a].extent - 1);
    return origin;
  }

  // Bit i says whether slot first_slot + i lies in the region. first_slot is a multiple of 32, or else of 16,
  // and then only 16 bits count.
  template <int kAxes>
  TS_PORTABLE uint32_t slots_in(const Region<kAxes>& region, const Point<kAxes>& origin,
                                int first_slot) const {
    uint32_t bits = ~0U;
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const Axis& axis = axes[a];
      const Range slots = axis.slots_of(region.along[a], origin.at[a]);
      if (a == kAxes - 1) {
        bits &= slots.bits(first_slot);
      } else {
        bits &= slots.bits(first_slot & (axis.period() - 1)) * axis.repeat;
      }
    }
    return bits;
  }
};

// Each subgrid's tiles in another order: row by row still, but with one axis moved behind the others. The
// members count tiles along the faster axes, that one and the slower ones.
struct BoxOrder {
  Divisor faster;
  Divisor moved;
  Divisor slower;

  TS_PORTABLE int operator[](int rank) const {
    const int row = rank / faster;
    const int slab = row / slower;
    return ((slab / moved * slower + row % slower) * moved + slab % moved) * faster + rank % faster;
  }
};

// The tiles that cover a region of one subgrid.
template <int kAxes>
class BoxList {
 public:
  TS_PORTABLE BoxList(const Boxes& boxes, int subgrid, const Region<kAxes>& region, bool empty)
      : boxes_(boxes), first_(subgrid), size_(empty ? 0 : 1) {
#pragma unroll
    for (int a = kAxes - 1; a >= 0; --a) {
      const Boxes::Axis& axis = boxes.axes[a];
      const int first = region.along[a].begin >> axis.step_shift;
      first_ = first_ * axis.tiles + first;
      counts_[a] = ceil_div<uint32_t>(region.along[a].end - (first << axis.step_shift), axis.extent);
      size_ *= static_cast<int>(counts_[a]);
    }
  }

  TS_PORTABLE int size() const { return size_; }

  TS_PORTABLE int operator[](uint32_t index) const {
    int tile = first_;
    int pitch = 1;
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const Boxes::Axis& axis = boxes_.axes[a];
      const uint32_t digit = a + 1 < kAxes ? index % counts_[a] : index;
      tile += static_cast<int>(digit) * (axis.extent >> axis.step_shift) * pitch;
      index /= counts_[a];
      pitch *= axis.tiles;
    }
    return tile;
  }

 private:
  const Boxes& boxes_;
  int first_;
  int size_;
  uint32_t counts_[kAxes];
};

// The boxes of one side, and then `extra` more tokens in tiles of consecutive ones.
template <int kAxes, int kSlots>
struct BoxTiling {
  const Neighborhood& grid;
  const Boxes& boxes;
  int extra;

  TS_PORTABLE int size() const { return grid.tokens() + extra; }
  // What a GridMap turns into coordinates for the copy engine.
  TS_PORTABLE int origin(int tile) const { return tile * kSlots; }
  TS_PORTABLE int extra_tiles() const { return ceil_div(extra, kSlots); }
  TS_PORTABLE int count() const { return boxes.count + extra_tiles(); }
  TS_PORTABLE bool is_extra(int tile) const { return tile >= boxes.count; }
  TS_PORTABLE int extra_token(int tile, int slot) const { return (tile - boxes.count) * kSlots + slot; }

  // These three are for boxes only.
  TS_PORTABLE int subgrid_number(int tile) const { return tile / boxes.per_subgrid; }
  TS_PORTABLE Subgrid<kAxes> subgrid(int tile) const { return {grid, subgrid_number(tile)}; }
  TS_PORTABLE Point<kAxes> position(int tile, int slot) const {
    return boxes.position(boxes.origin<kAxes>(tile), slot);
  }

  // The token in a slot of a tile, or -1 if the slot is padding.
  TS_PORTABLE int token(int tile, int slot) const {
    if (is_extra(tile)) return extra_token(tile, slot) < extra ? grid.tokens() + extra_token(tile, slot) : -1;
    const Point<kAxes> point = position(tile, slot);
    return subgrid(tile).holds(point) ? subgrid(tile).token(point) : -1;
  }
};

// A visible pair's entry in its head's relative position bias is key(...) - query(...).
struct BiasCode {
  template <int kAxes>
  TS_PORTABLE static int key(const Neighborhood& grid, const Point<kAxes>& point) {
    int code = 0;
#pragma unroll
    for (int a = kAxes - 1; a >= 0; --a) code = code * (2 * grid.axes[a].window - 1) + point.at[a];
    return code;
  }

  template <int kAxes>
  TS_PORTABLE static int query(const Neighborhood& grid, const Point<kAxes>& point) {
    return key(grid, point) - grid.offsets() / 2;
  }
};

}  // namespace tilesieve
