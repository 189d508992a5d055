// Counts what a walk over a mask meets, on the host, by the code that the kernels run.
#pragma once

#include <cstdint>
#include <vector>

#include "attention/problem.h"
#include "attention/variants.h"
#include "masks/neighborhood.h"

namespace tilesieve::attention {

// Pairs of a query and a key, added up in a square of cells, row by row. Each row holds an equal share of the
// queries, and each column of the keys.
using Picture = std::vector<std::int64_t>;

// Of one batch entry and head.
struct Census {
  std::int64_t full = 0;  // tiles, like the next two
  std::int64_t partial = 0;
  std::int64_t skipped = 0;
  std::int64_t multiplied = 0;  // pairs of slots, padding included
  Picture in_full_tiles;
  Picture in_partial_tiles;
};

// Each tile of the `own` side visits its list. `boxes` is read only for a neighborhood.
Census count_tiles(const Problem& problem, TileShape tile, Side own, const NeighborhoodParams& boxes,
                   int cells);

// For the warp-level walk of a neighborhood, where a tile is one warp's tokens by the run that they reach.
Census count_runs(const Neighborhood& grid, const Boxes& boxes, Side own, int box_slots, int warp_slots,
                  int cells);

Picture visible_pairs(const Problem& problem, int cells);

}  // namespace tilesieve::attention
