// The passes that write NVFP4 activations in the padded layout. They differ only in where a row comes from.
#pragma once

#include "moe/operands.h"

namespace tilesieve::moe {

// The caller's indices into an axis of `limit` entries.
struct Indices {
  const void* data;  // null: each is its own position
  bool wide;         // int64, else int32
  int limit;

  TS_PORTABLE int64_t unchecked(int at) const {
    if (data == nullptr) return at;
    return wide ? static_cast<const int64_t*>(data)[at] : static_cast<const int*>(data)[at];
  }

  TS_PORTABLE int operator[](int at) const {
    const int64_t index = unchecked(at);
    return index >= 0 && index < limit ? static_cast<int>(index) : kNoRow;
  }
};

// Makes one row of the result from one row of the source.
struct Move {
  int expert;
  int row;
  int source;
  int route;
  bool valid;  // else it is skipped
};

struct Transfer {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 3;

  int moves;
  Padding padding;  // if it has counts, moves are numbered like the rows, and only the live ones are made
  Indices targets;  // expert * capacity + row
  Indices sources;
  Indices routes;

  PaddedCodes out;
  bool row_major_scales;

  TS_PORTABLE Move move(int number) const {
    const int target = targets[number];
    const int source = sources[number];
    const int route = routes[number];
    return {target / out.capacity, target % out.capacity, source, route, (target | source | route) >= 0};
  }

  TS_PORTABLE unsigned char* codes_at(const Move& move, int column) const {
    return out.codes + out.code_index(move.expert, move.row, column);
  }

  TS_PORTABLE unsigned char* scale_at(const Move& move, int column) const {
    return out.scales + (row_major_scales
                             ? out.code_index(move.expert, move.row, column) / (kBlockColumns / 2)
                             : out.scale_index(move.expert, move.row, column / kBlockColumns));
  }

  TS_PORTABLE int64_t source_index(const Move& move, int column) const {
    return int64_t{move.source} * out.columns + column;
  }
};

// On a GPU each lane loads kDepth runs of kRunColumns before it stores any. Sources are aligned to 16 bytes.

struct QuantizePass : Transfer {
  static constexpr int kRunColumns = kOctetColumns;
  static constexpr int kDepth = 4;

  const BFloat16Bits* values;  // [sources][columns]
  const float* weights;        // [routes], or null
  ExpertNumbers global_scales;
};

struct ActivatePass : Transfer {
  static constexpr int kRunColumns = kOctetColumns;
  static constexpr int kDepth = 2;

  const BFloat16Bits* values;  // [sources][2 * columns]
  bool interleaved;            // gate and up alternate block by block, else each has half of the row
  Activation activation;
  ExpertNumbers global_scales;

  TS_PORTABLE const BFloat16Bits* gate_at(const Move& move, int column) const {
    const int ups_before = interleaved ? column - column % kBlockColumns : 0;
    return values + 2 * source_index(move, 0) + column + ups_before;
  }

  TS_PORTABLE int up_distance() const { return interleaved ? kBlockColumns : out.columns; }
};

struct CopyPass : Transfer {
  static constexpr int kRunColumns = kBlockColumns;
  static constexpr int kDepth = 4;

  const unsigned char* codes;   // [sources][columns / 2]
  const unsigned char* scales;  // [sources][columns / 32]
};

}  // namespace tilesieve::moe
