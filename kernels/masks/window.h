// The window of neighborhood attention, along one axis.
#pragma once

#include "masks/mask.h"

namespace tilesieve {

inline constexpr int kGridAxes = 3;

// Dilation deals an axis's positions into groups, which never meet. Within a group, positions are numbered
// from 0 and the window has no gaps; all ranges here count that way. Both ends of both kinds of range never
// fall as the position rises.
struct WindowAxis {
  int length = 1;
  int window = 1;
  Divisor stride = 1;
  Divisor dilation = 1;
  bool causal = false;

  TS_PORTABLE int group_length(int group) const { return (length - group + dilation - 1) / dilation; }

  // How far a window starts before the first query that shares it, away from the borders.
  TS_PORTABLE int lead() const { return causal ? window - stride : (window >> 1) - (stride >> 1); }

  // At a border the window slides inwards, and keeps its size.
  TS_PORTABLE Range keys_of(int query, int group_length) const {
    const int begin = clamped(query / stride * stride - lead(), 0, group_length - window);
    return {begin, causal ? query + 1 : begin + window};
  }

  TS_PORTABLE Range queries_of(int key, int group_length) const {
    const int first = greater(key - window + lead() + stride, 0) / stride * stride;
    const int end = ((key + lead()) / stride + 1) * stride;
    const int begin = key < window ? 0 : first;
    return {causal ? key : begin, key < group_length - window ? lesser(end, group_length) : group_length};
  }
};

// Which of a sample's keys exist, as bytes.
struct KeyPresence {
  const unsigned char* data;  // null if all do
  int64_t batch_stride;
  int64_t token_stride;

  TS_PORTABLE bool has(int batch, int token) const {
    return data == nullptr || data[batch * batch_stride + token * token_stride] != 0;
  }
};

// Leaves room to number a tile at every position of a padded grid.
inline constexpr int kMaxGridTokens = 1 << 27;

// Tokens are numbered row by row. Extra keys, which every query sees, are numbered after the grid's.
struct Neighborhood {
  WindowAxis axes[kGridAxes];  // the fastest first; those that the grid lacks have length 1
  int extra_keys = 0;
  KeyPresence grid_presence = {};
  KeyPresence extra_presence = {};

  TS_PORTABLE int tokens() const { return axes[0].length * axes[1].length * axes[2].length; }
  TS_PORTABLE int window_keys() const { return axes[0].window * axes[1].window * axes[2].window; }
  // The entries of one head's relative position bias.
  TS_PORTABLE int offsets() const {
    return (2 * axes[0].window - 1) * (2 * axes[1].window - 1) * (2 * axes[2].window - 1);
  }
  // How many axes a kernel must walk.
  TS_PORTABLE int rank() const {
    if (axes[2].length > 1) return 3;
    return axes[1].length > 1 ? 2 : 1;
  }
};

}  // namespace tilesieve
