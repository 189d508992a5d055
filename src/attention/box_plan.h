// Chooses the shapes of a neighborhood's tiles by counting the work that each would take.
#pragma once

#include <array>

#include "masks/neighborhood.h"

namespace tilesieve::attention {

using Extents = std::array<int, kGridAxes>;  // powers of two, the fastest axis first

enum class Placement : std::uint8_t { kFixed, kFloating };

Boxes make_boxes(const Neighborhood& grid, const Extents& extents, Placement placement);

// For a NeighborhoodMask with tiles of so many slots, each a power of two.
NeighborhoodParams plan_boxes(const Neighborhood& grid, int query_slots, int key_slots, Placement keys);

// How many consecutive slots of a floating key box hold all that half a query box sees there: 64, 96 or 128.
// Both boxes have 128 slots.
int seen_width(const NeighborhoodParams& boxes);

// For the warp-level kernels, where a block of `slots` tokens of one side loads just what they reach, and
// each `warp_slots` of them multiply a run of that.
Boxes plan_spans(const Neighborhood& grid, int slots, int warp_slots);

// The most tokens that one such box reaches.
std::int64_t widest_span(const Neighborhood& grid, const Boxes& boxes, Side side);

}  // namespace tilesieve::attention
