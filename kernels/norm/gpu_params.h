// What the host passes to the norms' kernels, and the shapes that both sides must know.
//
// A *team* of threads shares a row. Each thread has some *pieces* of it, which it alone loads and stores.
#pragma once

#ifndef __CUDACC__
#include <compare>
#endif

#include "norm/params.h"

namespace tilesieve::norm {

enum class Reach : cuda::std::uint8_t {
  kLanes,     // a warp holds one team or several
  kWarps,     // a block does
  kCluster,   // a team is a cluster of blocks
  kStreamed,  // a team is a block, too small for the row: each pass loads it again, in segments
};

inline constexpr int kMostBlockWarps = 16;
inline constexpr int kMostClusterBlocks = 8;
inline constexpr int kMostSums = 8;  // in one pass over a row
inline constexpr int kMostStaticBytes = 2048;

struct TeamShape {
  Reach reach;
  int lanes;     // of a warp, that share a row
  int elements;  // of a row, for each thread
  int piece_bytes;
  int stages;     // rows that a team has on chip or on their way
  int registers;  // the most that a thread may use

  TS_PORTABLE constexpr int warp_columns() const { return lanes * elements; }

#ifndef __CUDACC__
  auto operator<=>(const TeamShape&) const = default;
#endif
};

struct SweepParams {
  Params call;
  Divisor team_warps;  // in one block
  Divisor team_blocks;
  int block_teams;
  int row_step;  // how many teams there are
  int segments;
  int term_stride;  // floats in each row of RMSNorm's terms, which is one for each block or cluster
};

inline constexpr int kSumThreads = 512;

// Sums [rows, stride] floats over each segment of the rows.
struct SumParams {
  const float* terms;
  int rows;
  int stride;       // a multiple of 4
  int block_quads;  // how many runs of 4 columns a block takes: a power of two, up to 32
  int segment_rows;
  Routing routing;  // if it is sorted, the segments are the experts'

  // [segments, columns], then [segments] for the next column unless null.
  int columns;
  void* sums;
  void* next_sums;
};

}  // namespace tilesieve::norm
