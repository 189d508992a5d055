// What the host passes to the warp-level attention kernels, and the shapes that both sides must know.
//
// In all of them a block keeps its *own* tokens, of one side, and streams the *others* through in stages.
#pragma once

#ifndef __CUDACC__
#include <compare>
#endif

#include "attention/dq_squares.h"
#include "attention/schedule.h"
#include "attention/score_form.h"
#include "common/rows.h"
#include "masks/boxes.h"

namespace tilesieve {

enum class Sweep : cuda::std::uint8_t {
  kForward,
  kQueryGradient,
  kKeyGradient,
  // The targets of a WindowProduct.
  kToSlots,
  kToQueries,
  kToKeys,
};

inline constexpr int kSweepMaskTile = 128;  // for masks over sequences, on both sides

struct SweepShape {
  Sweep sweep;
  int element_bytes;
  int piece_bytes;  // what a thread copies at once
  int head_size;    // padded, like the next
  int value_size;
  int slices;  // blocks that share a wide result's channels, each working out all the scores
  int warps;
  int warp_tiles;  // of 16 own tokens
  int chunk;       // others that a warp multiplies at once
  int resident;    // blocks on an SM, as far as registers go
  bool biased;
  // All that a block meets fits in one stage. It then works that out once, for several streams.
  bool one_stage = false;
  bool paired = false;      // two warps share their own keys, one for dK and one for dV
  bool one_buffer = false;  // there is no room to fetch a stage while another is multiplied
  bool sums_dq = false;     // such pairs also take dQ's product, so that no kernel owns queries

  TS_PORTABLE constexpr Side own_side() const {
    return sweep == Sweep::kKeyGradient || sweep == Sweep::kToKeys ? Side::kKeys : Side::kQueries;
  }
  TS_PORTABLE constexpr int threads() const { return 32 * warps; }
  TS_PORTABLE constexpr int warp_rows() const { return 16 * warp_tiles; }
  TS_PORTABLE constexpr int sharers() const { return paired ? 2 : 1; }
  TS_PORTABLE constexpr int owners() const { return warps / sharers(); }  // warps or pairs
  TS_PORTABLE constexpr int own_rows() const { return owners() * warp_rows(); }
  TS_PORTABLE constexpr int stages() const { return one_stage || one_buffer ? 1 : 2; }

  // A token has a head row, of Q or K, and a value row, of V or dO.
  TS_PORTABLE constexpr int head_columns() const {
    return sweep >= Sweep::kToSlots ? head_size / slices : head_size;
  }
  TS_PORTABLE constexpr int value_columns() const {
    if (sweep == Sweep::kForward) return value_size / slices;
    return sweep >= Sweep::kToSlots ? 0 : value_size;
  }
  TS_PORTABLE constexpr int other_columns() const { return head_columns() + value_columns(); }
  TS_PORTABLE constexpr int own_columns() const {
    return sweep == Sweep::kForward ? greater(head_columns(), value_columns()) : other_columns();
  }

  // Others that a warp fetches at once. Long rows come in short stages, which should still occupy all warps.
  TS_PORTABLE constexpr int fetched_rows() const {
    if (other_columns() * element_bytes <= 128) return 32;
    const bool whole_lines = (head_columns() | value_columns()) * element_bytes % 128 == 0;
    return whole_lines && warp_tiles > 1 && chunk <= 32 && other_columns() * element_bytes >= 512 ? 8 : 16;
  }

  // An other's label holds the kernel's notes, a bit for each own token, and with one stage its token.
  TS_PORTABLE constexpr int label_bytes() const {
    const int notes = (own_side() == Side::kKeys || sweep >= Sweep::kToSlots ? 8 : 0) + (biased ? 8 : 0);
    return notes + ceil_div(ceil_div(own_rows(), 32) + (one_stage ? 1 : 0), 2) * 8;
  }

  TS_PORTABLE constexpr int own_bytes() const { return own_rows() * own_columns() * element_bytes; }
  TS_PORTABLE constexpr int other_row_bytes() const {
    return other_columns() * element_bytes + label_bytes();
  }
  TS_PORTABLE constexpr int64_t shared_bytes(int stage_rows) const {
    return handovers_offset(stage_rows) + (int{paired} + int{sums_dq}) * int64_t{handover_bytes()};
  }

  // A handover holds a number for each score of a stage. They come last in shared memory.
  TS_PORTABLE constexpr int handover_bytes() const { return own_rows() * chunk * element_bytes; }
  TS_PORTABLE constexpr int64_t handovers_offset(int stage_rows) const {
    return own_bytes() + int64_t{stages()} * stage_rows * other_row_bytes();
  }

#ifndef __CUDACC__
  auto operator<=>(const SweepShape&) const = default;
#endif
};

// Which others a block meets.
struct WalkParams {
  Streams streams;  // that blocks start with; each is one batch entry and one head of the own side
  int all_streams;  // a block goes on to those that are multiples of streams.count further
  Divisor tiles;    // of each stream
  int stage_rows;
  MaskParams mask;
  Neighborhood grid;
  Boxes boxes;
};

// A grid's keys or their gradients, or the extra ones.
struct KeyRows {
  StridedRows k;
  StridedRows v;
};

// [heads, offsets] floats.
struct BiasParams {
  const float* values;
  float* gradient;    // zero at launch; null if not wanted
  int shared_offset;  // in bytes: where a block collects its part of the gradient, or 0 if there is no room
};

struct SweepParams {
  WalkParams walk;
  StridedRows q;
  KeyRows keys[2];
  StridedRows out;
  RowValues lse;
  BlockMaxima maxima;
  Sinks sinks;
  BiasParams bias;
  ScoreScale scores;
  Divisor heads_per_kv_head;

  StridedRows d_out;
  RowValues d_lse;
  StridedRows d_q;
  KeyRows d_keys[2];
  QueryScratch scratch;  // in tiles of one query, with no sums
  DqSquares dq_squares;
  float scale;
};

struct WindowProductParams {
  WalkParams walk;
  StridedRows queries;
  StridedRows keys;
  StridedRows slots;
};

}  // namespace tilesieve
