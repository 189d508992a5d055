// Which keys of one box the queries of another see, in the form that Hopper's forward kernel applies.
//
// A window is a product of ranges. So what a query sees is the intersection of a bit set for each of its
// coordinates, and a box has far fewer coordinates than queries.
#pragma once

#include "masks/neighborhood.h"

namespace tilesieve {

// A warpgroup multiplies only kWidth consecutive keys of the tile. The planner sees to it that they suffice.
template <int kAxes, int kWidth>
struct SeenKeys {
  static constexpr int kSlots = 128;  // of both tiles
  static constexpr int kQuad = 4;

  // The four lanes of a quad take pairs of slots in turn. Each has a bit for each of its own.
  struct alignas(16) QuadBits {
    uint32_t of_lane[kQuad];
  };

  TS_PORTABLE static int slot(int lane, int bit) { return bit / 2 * 8 + lane * 2 + bit % 2; }

  // These two are indexed by one axis's field of a query's slot.
  QuadBits along[kAxes][kSlots];
  int first_keys[kSlots];  // along the slowest axis
  QuadBits present;

  // One coordinate of a query box. They are numbered along one axis after the other.
  struct alignas(16) Coordinate {
    Range window;
    uint16_t axis;
    uint16_t field;   // of the slots that have it
    uint32_t repeat;  // a lane's bit at the start of each period of the keys' field
  };
  static constexpr int kMostCoordinates = kSlots + kAxes - 1;

  TS_PORTABLE static int coordinates(const Boxes& queries) {
    int count = 0;
#pragma unroll
    for (int a = 0; a < kAxes; ++a) count += queries.axes[a].extent;
    return count;
  }

  TS_PORTABLE static Coordinate coordinate(const NeighborhoodParams& params, int query_tile, int number) {
    int a = 0;
#pragma unroll
    for (int faster = 0; faster + 1 < kAxes; ++faster) {
      if (a == faster && number >= params.queries.axes[faster].extent)
        number -= params.queries.axes[a++].extent;
    }
    const WindowAxis& axis = params.grid.axes[a];
    const int length = axis.length / axis.dilation;  // all dilation groups are alike here
    const int at = params.queries.origin<kAxes>(query_tile)[a] + number;
    return {axis.keys_of(lesser(at, length - 1), length), static_cast<uint16_t>(a),
            static_cast<uint16_t>(number << params.queries.axes[a].shift),
            ~0U / low_bits(bits_below(params.keys.axes[a].period(), 0))};
  }

  TS_PORTABLE void note(const Boxes& keys, int key_tile, const Coordinate& coordinate) {
    const int a = coordinate.axis;
    const Boxes::Axis& axis = keys.axes[a];
    const bool extra = key_tile >= keys.count;
    const Range slots =
        extra ? Range{0, axis.period()} : axis.slots_of(coordinate.window, keys.origin<kAxes>(key_tile)[a]);
    if (kWidth < kSlots && a == kAxes - 1)
      first_keys[coordinate.field] = lesser(slots.begin & -8, kSlots - kWidth);

    QuadBits bits{};
#pragma unroll
    for (int lane = 0; lane < kQuad; ++lane) {
      const int first = 2 * lane & (axis.period() - 1);
      bits.of_lane[lane] =
          Range{bits_below(slots.begin, first), bits_below(slots.end, first)}.bits(0) * coordinate.repeat;
    }
    along[a][coordinate.field] = bits;
  }

  // Where the keys of the warpgroup that starts at this slot begin.
  TS_PORTABLE int first_key(const Boxes& queries, int first_slot) const {
    return kWidth == kSlots ? 0 : first_keys[first_slot & queries.axes[kAxes - 1].field];
  }

  // Bit i is for slot(lane, i), counted from first_key.
  TS_PORTABLE uint32_t by_query(const Boxes& queries, int query_slot, int lane, int first_key) const {
    uint32_t bits = present.of_lane[lane];
#pragma unroll
    for (int a = 0; a < kAxes; ++a) bits &= along[a][query_slot & queries.axes[a].field].of_lane[lane];
    return bits >> (first_key >> 2);
  }

 private:
  // Of the lane whose first slot is given.
  TS_PORTABLE static int bits_below(int slot, int first) {
    return (slot >> 3) * 2 + clamped((slot & 7) - first, 0, 2);
  }
};

}  // namespace tilesieve
