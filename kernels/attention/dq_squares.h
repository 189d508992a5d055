// The float32 sums of dQ of the warp-level backward pass.
#pragma once

#include "attention/pass_params.h"

namespace tilesieve {

// Each head's queries come in runs, and each run in squares of eight queries by eight channels. A square has
// its even channels first, so that a warp adds one register of an accumulator to one cache line.
struct DqSquares {
  static constexpr int kQueries = 64;  // of a run
  static constexpr int kChannels = 128;

  float* sums;
  Divisor heads;
  Divisor runs;  // of each head

  TS_PORTABLE int run(int batch, int head, int query) const {
    return (batch * heads + head) * runs + query / kQueries;
  }

  // Within a run.
  TS_PORTABLE static constexpr int offset(uint32_t query, uint32_t channel) {
    const uint32_t square = query / 8 * (kChannels / 8) + channel / 8;
    return static_cast<int>(square * 64 + channel % 2 * 32 + query % 8 * 4 + channel % 8 / 2);
  }

  TS_PORTABLE float* at(int run, int query, int channel) const {
    return sums + int64_t{run} * kQueries * kChannels + offset(query, channel);
  }
};

struct RoundParams {
  DqSquares squares;
  AlignedRows d_q;
  int queries;
  int head_size;
  float scale;
};

}  // namespace tilesieve
