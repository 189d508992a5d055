// What a call decides before it launches: the kernel, the order of the work, and the scores' scale.
#pragma once

#include "attention/problem.h"
#include "attention/variants.h"

namespace tilesieve::attention::hopper {

// The two facts about a GPU that shape a schedule.
struct Capacity {
  int sm_count;
  int l2_bytes;
};

struct Plan {
  MainVariant variant;
  ScoreScale scores;
  Schedule schedule;
  int query_tiles;
  NeighborhoodParams boxes;  // for a neighborhood
};

// These are for a problem whose sizes have a kernel.
HeadShape head_shape(const Problem& problem);
// But for what the plan's boxes decide.
MainVariant variant_for(const Problem& problem, Job job);

// The kernels of a backward pass, in order. Where kBackward follows others, the device runs either those or
// it.
std::span<const Job> backward_jobs(const Problem& problem, bool deterministic, Capacity capacity);

Plan make_plan(const Problem& problem, Job job, Capacity capacity);

}  // namespace tilesieve::attention::hopper
