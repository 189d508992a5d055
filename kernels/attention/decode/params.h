// What the host passes to the decoding kernels, and the shapes that both sides must know.
#pragma once

#ifndef __CUDACC__
#include <compare>
#endif

#include "attention/decode/shares.h"
#include "attention/pass_params.h"
#include "attention/score_form.h"
#include "common/rows.h"

namespace tilesieve::attention::decode {

inline constexpr int kLineBytes = 128;

struct BlockShape {
  int element_bytes;
  int piece_bytes;    // what a thread copies at once
  int head_columns;   // padded to whole lines
  int slice_columns;  // of the values, for one warp
  int slices;         // warps that share their rows, each working out all the scores
  int row_warps;      // warps with 16 rows each
  int step_keys;
  int stages;
  bool shared_kv;  // the values are the keys' first channels

  TS_PORTABLE constexpr int warps() const { return slices * row_warps; }
  TS_PORTABLE constexpr int threads() const { return 32 * warps(); }
  TS_PORTABLE constexpr int rows() const { return 16 * row_warps; }

  TS_PORTABLE constexpr int value_columns() const {
    const int line = kLineBytes / element_bytes;
    return shared_kv ? head_columns : ceil_div(slices * slice_columns, line) * line;
  }

  TS_PORTABLE constexpr int64_t query_bytes() const { return int64_t{rows()} * head_columns * element_bytes; }
  TS_PORTABLE constexpr int64_t stage_bytes() const {
    return int64_t{step_keys} * (head_columns + (shared_kv ? 0 : value_columns())) * element_bytes;
  }
  TS_PORTABLE constexpr int64_t shared_bytes() const { return query_bytes() + stages * stage_bytes(); }

#ifndef __CUDACC__
  auto operator<=>(const BlockShape&) const = default;
#endif
};

inline constexpr int kMostAttendingThreads = 256;  // on an SM, so that each may have 255 registers
inline constexpr int kMostSurveyingThreads = 1024;
inline constexpr int kMostMergingWarps = 16;
inline constexpr int kMergedColumns = 128;  // by one block

// For all three kernels.
struct Params {
  Work work;
  Crews crews;
  Parts parts;
  StridedRows q;
  StridedRows k;  // by page, like v
  StridedRows v;
  StridedRows out;  // with adjacent channels
  RowValues lse;
  BlockMaxima maxima;
  Sinks sinks;
  ScoreScale scores;
  Divisor heads_per_kv_head;
};

}  // namespace tilesieve::attention::decode
