#include "attention/box_plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <map>
#include <ranges>
#include <vector>

#include "runtime/memo.h"

namespace tilesieve::attention {
namespace {

// In units of a visit to a full tile.
constexpr double kMaskingCost = 0.15;
constexpr double kItemCost = 1;
constexpr double kFetchingCost = 0.3;  // the part that is paid for keys that are not multiplied too
// Loading one token for a block, in units of one warp's multiplying it.
constexpr double kLoadingCost = 1;

// What a plan depends on.
using Signature = std::array<int, 5 * kGridAxes + 4>;

Signature signature(const Neighborhood& grid, int first, int second, int third) {
  Signature numbers = {first, second, third, int{grid.extra_keys > 0}};
  auto* next = numbers.begin() + 4;
  for (const auto& [length, window, stride, dilation, causal] : grid.axes) {
    next = std::ranges::copy(std::array<int, 5>{length, window, stride, dilation, int{causal}}, next).out;
  }
  return numbers;
}

// Widest along the fastest axis first, so that those win ties.
std::vector<Extents> shapes_of(int slots, int rank) {
  std::vector<Extents> shapes;
  for (int x = slots; x >= 1; x /= 2) {
    for (int y = slots / x; y >= 1; y /= 2) {
      const int z = slots / x / y;
      if ((rank > 1 || y == 1) && (rank > 2 || z == 1)) shapes.push_back({x, y, z});
    }
  }
  return shapes;
}

// Calls use(any, all) with the reach of each box along one dilation group.
template <class Use>
void for_each_reach(const WindowAxis& axis, int group, int extent, Side side, Use use) {
  const int length = axis.group_length(group);
  const auto reach = [&](int at) {
    return side == Side::kQueries ? axis.keys_of(at, length) : axis.queries_of(at, length);
  };
  for (int first = 0; first < length; first += extent) {
    const Range low = reach(first);
    const Range high = reach(std::min(first + extent, length) - 1);
    use(Range{low.begin, high.end}, Range{high.begin, low.end});
  }
}

// Counts along the axes multiply.
struct Work {
  double items = 0;
  double visits = 0;
  double full_visits = 0;

  Work operator*(const Work& other) const {
    return {items * other.items, visits * other.visits, full_visits * other.full_visits};
  }
  // `share` of each tile's keys is multiplied.
  double cost(double share) const {
    return kItemCost * items + std::lerp(share, 1.0, kFetchingCost) * visits +
           kMaskingCost * (visits - full_visits);
  }
};

Work work_along(const WindowAxis& axis, int query_extent, int key_extent, Placement keys) {
  Work work;
  for_each_reach(axis, 0, query_extent, Side::kQueries, [&](Range any, Range all) {
    const int first = keys == Placement::kFloating ? any.begin : any.begin / key_extent * key_extent;
    work.items += 1;
    work.visits += ceil_div(any.end - first, key_extent);
    work.full_visits += std::max((all.end - first) / key_extent - ceil_div(all.begin - first, key_extent), 0);
  });
  return work;
}

constexpr int kHalvedSlots = 128;

// The halves of a query box differ along the slowest axis alone, which also orders the key box's slots.
int seen_width(const Neighborhood& grid, int query_extent, int key_extent) {
  if (grid.extra_keys > 0) return kHalvedSlots;
  const WindowAxis& axis = grid.axes[grid.rank() - 1];
  const Boxes::Axis keys = {.extent = key_extent,
                            .shift = std::countr_zero<unsigned>(kHalvedSlots / key_extent)};
  const int half = ceil_div(query_extent, 2);
  const int length = axis.group_length(0);
  const auto window = [&](int at) { return axis.keys_of(std::min(at, length - 1), length); };
  int widest = 64;
  for (int first = 0; first < length && widest < kHalvedSlots; first += half) {
    const Range seen = {window(first).begin, window(first + half - 1).end};
    for (int origin = window(first - first % query_extent).begin; origin < seen.end; origin += key_extent) {
      const Range slots = keys.slots_of(seen, origin);
      widest = std::max(widest, slots.end - (slots.begin & -8));
    }
  }
  return ceil_div(widest, 32) * 32;
}

std::pair<Extents, Extents> cheapest_boxes(const Neighborhood& grid, int query_slots, int key_slots,
                                           Placement keys) {
  std::map<std::array<int, 3>, Work> counted;
  const auto along = [&](int a, const Extents& query_box, const Extents& key_box) {
    const auto [entry, is_new] = counted.try_emplace({a, query_box.at(a), key_box.at(a)});
    if (is_new) entry->second = work_along(grid.axes[a], query_box.at(a), key_box.at(a), keys);
    return entry->second;
  };
  std::map<std::array<int, 2>, int> widths;
  const auto share = [&](const Extents& query_box, const Extents& key_box) {
    if (keys == Placement::kFixed || query_slots != kHalvedSlots || key_slots != kHalvedSlots) return 1.0;
    const std::array extents = {query_box.at(grid.rank() - 1), key_box.at(grid.rank() - 1)};
    const auto [entry, is_new] = widths.try_emplace(extents);
    if (is_new) entry->second = seen_width(grid, extents[0], extents[1]);
    return static_cast<double>(entry->second) / kHalvedSlots;
  };
  std::pair<Extents, Extents> best;
  double least = std::numeric_limits<double>::infinity();
  const std::vector<Extents> key_boxes = shapes_of(key_slots, grid.rank());
  for (const Extents& query_box : shapes_of(query_slots, grid.rank())) {
    for (const Extents& key_box : key_boxes) {
      const Work work =
          along(0, query_box, key_box) * along(1, query_box, key_box) * along(2, query_box, key_box);
      const double cost = work.cost(share(query_box, key_box));
      if (cost < least) std::tie(least, best) = std::pair(cost, std::pair(query_box, key_box));
    }
  }
  return best;
}

// The tiles in work at one time form a slab, and L2 should hold what they reach. That is least for a slab
// across the axis that is the most windows long.
BoxOrder order_of(const Neighborhood& grid, const Boxes& boxes) {
  const auto windows = [&](int a) {
    return static_cast<double>(grid.axes[a].group_length(0)) / grid.axes[a].window;
  };
  int moved = std::ranges::max(std::views::iota(0, grid.rank()) | std::views::reverse, {}, windows);
  int faster = 1;
  int slower = 1;
  for (int a = 0; a < kGridAxes; ++a) {
    if (a != moved) (a < moved ? faster : slower) *= boxes.axes[a].tiles;
  }
  return {faster, boxes.axes[moved].tiles, slower};
}

// The mean width of what boxes of this extent reach.
double mean_span(const WindowAxis& axis, int extent) {
  const Work work = work_along(axis, extent, 1, Placement::kFloating);
  return work.visits / work.items;
}

// A warp's run stretches, row by row, from the first token that it reaches to the last.
double span_cost(const Neighborhood& grid, const Extents& box, int slots, int warp_slots) {
  const int warps = slots / warp_slots;
  double boxes = 1;
  double span = 1;
  double run = 1;
  for (int a = 0; a < kGridAxes; ++a) {
    const WindowAxis& axis = grid.axes[a];
    const int warp_extent = std::min(box.at(a), warp_slots);
    warp_slots /= warp_extent;
    boxes *= ceil_div(axis.group_length(0), box.at(a));
    run += (mean_span(axis, warp_extent) - 1) * span;
    span *= mean_span(axis, box.at(a));
  }
  return boxes * (kLoadingCost * (span + slots) + warps * run);
}

}  // namespace

Boxes make_boxes(const Neighborhood& grid, const Extents& extents, Placement placement) {
  Boxes boxes = {.per_subgrid = 1, .count = 1};
  int shift = 0;
  for (int a = 0; a < kGridAxes; ++a) {
    const int extent = extents.at(a);
    const int bits = std::countr_zero(static_cast<unsigned>(extent));
    const int period = extent << shift;
    const int step_shift = placement == Placement::kFixed ? bits : 0;
    const int tiles = ceil_div(grid.axes[a].group_length(0), 1 << step_shift);
    boxes.axes[a] = {extent, shift, ~0U / low_bits(period), step_shift, tiles};
    boxes.per_subgrid = boxes.per_subgrid * tiles;
    boxes.count *= tiles * grid.axes[a].dilation;
    shift += bits;
  }
  return boxes;
}

NeighborhoodParams plan_boxes(const Neighborhood& grid, int query_slots, int key_slots, Placement keys) {
  static runtime::Memo<Signature, std::pair<Extents, Extents>> plans;
  const auto& [query_box, key_box] =
      plans.get(signature(grid, query_slots, key_slots, static_cast<int>(keys)),
                [&] { return cheapest_boxes(grid, query_slots, key_slots, keys); });
  const Boxes query_boxes = make_boxes(grid, query_box, Placement::kFixed);
  const Boxes key_boxes = make_boxes(grid, key_box, keys);
  return {grid, query_boxes, key_boxes, order_of(grid, query_boxes), order_of(grid, key_boxes)};
}

int seen_width(const NeighborhoodParams& boxes) {
  static runtime::Memo<Signature, int> widths;
  const int query_extent = boxes.queries.axes[boxes.grid.rank() - 1].extent;
  const int key_extent = boxes.keys.axes[boxes.grid.rank() - 1].extent;
  return widths.get(signature(boxes.grid, query_extent, key_extent, 0),
                    [&] { return seen_width(boxes.grid, query_extent, key_extent); });
}

Boxes plan_spans(const Neighborhood& grid, int slots, int warp_slots) {
  static runtime::Memo<Signature, Extents> plans;
  const Extents& extents = plans.get(signature(grid, slots, warp_slots, 0), [&] {
    return std::ranges::min(shapes_of(slots, grid.rank()), {},
                            [&](const Extents& box) { return span_cost(grid, box, slots, warp_slots); });
  });
  return make_boxes(grid, extents, Placement::kFixed);
}

std::int64_t widest_span(const Neighborhood& grid, const Boxes& boxes, Side side) {
  std::int64_t span = 1;
  for (int a = 0; a < kGridAxes; ++a) {
    const WindowAxis& axis = grid.axes[a];
    int widest = 0;
    for (const int group : {0, axis.dilation - 1}) {
      for_each_reach(axis, group, boxes.axes[a].extent, side,
                     [&](Range any, Range /*all*/) { widest = std::max(widest, any.end - any.begin); });
    }
    span *= widest;
  }
  return span;
}

}  // namespace tilesieve::attention
