// How a GPU's threads share out the rows of a norm.
#pragma once

#include "norm/gpu_params.h"
#include "norm/problem.h"

namespace tilesieve::norm {

struct Chip {
  int compute_capability;
  int sm_count;
  int shared_bytes;  // for one block
};

struct Plan {
  TeamShape shape;
  int team_warps = 1;  // in one block
  int team_blocks = 1;
  int segments = 1;
  int block_teams = 1;
  int groups = 0;  // blocks, or clusters if a team is one
  int shared_bytes = 0;

  int threads() const { return block_teams * team_warps * shape.lanes; }
  int padded_width() const { return shape.warp_columns() * team_warps * team_blocks * segments; }
};

// The widest access that the width and every tensor's alignment allow.
int widest_piece(const Operator& op, const Params& params);

// The shape of a team does not depend on `rows`, so neither does any row's result.
Plan make_plan(const Operator& op, int rows, int width, int piece_bytes, const Chip& chip);

}  // namespace tilesieve::norm
