// What the back ends plan for a problem, and how much work each plan skips.
#pragma once

#include <string>
#include <vector>

#include "attention/census.h"

namespace tilesieve::attention {

// One kernel that multiplies.
struct ExplainedKernel {
  std::string backend;
  std::string name;
  bool backward;
  bool alternative = false;  // the GPU runs either it or those before it
  Side own;
  TileShape tile;  // the other side is 0 where a warp takes a run of any length
  // For a neighborhood, the slowest axis first. Empty for a side that is not cut into boxes.
  std::vector<std::int64_t> query_box;
  std::vector<std::int64_t> key_box;
  Census census;
};

struct Explanation {
  Picture visible;
  std::vector<ExplainedKernel> kernels;  // the forward one first
};

// The problem's mask must lie in host memory, so a GPU must be that of a Rehearsal.
Explanation explain(const Problem& problem, bool deterministic, int cells);

}  // namespace tilesieve::attention
