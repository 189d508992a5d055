// Describes operands to Hopper's copy engine. Everything here needs a ContextGuard.
#pragma once

#include "attention/problem.h"
#include "attention/sm90_params.h"

namespace tilesieve::attention::hopper {

// An operand with its extents. If the copy engine cannot follow it, `rows` is a copy's place in the
// workspace.
struct Placed {
  Operand source;
  int tokens;
  int heads;
  int columns;  // of 16 bits
  AlignedRows rows;
  bool copied;
};

// A grid's keys or values, or a gradient of theirs, and the extra ones.
struct PlacedKeys {
  Placed main;
  Placed extra;
};

// Each makes maps that move `slots` of a tile at once.

struct SequenceMaps {
  const Problem& problem;
  const MaskParams& mask;

  TensorMap of_queries(const Placed& operand, int slots) const;
  TensorMap of_keys(const PlacedKeys& operand, int slots) const { return of_queries(operand.main, slots); }
};

struct GridMaps {
  const Problem& problem;
  const NeighborhoodParams& mask;

  GridMap of_queries(const Placed& operand, int slots) const;
  GridMap of_keys(const PlacedKeys& operand, int slots) const;
};

}  // namespace tilesieve::attention::hopper
