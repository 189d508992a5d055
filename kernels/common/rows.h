// A [batch, tokens, heads, size] tensor with any strides. They count bytes.
#pragma once

#include "common/portable.h"

namespace tilesieve {

// One head of one batch entry, from some channel on.
struct HeadRows {
  char* data;
  int64_t token_stride;
  int64_t channel_stride;
  int size;

  TS_PORTABLE HeadRows from_channel(int first) const {
    return {data + first * channel_stride, token_stride, channel_stride, size - first};
  }
};

struct StridedRows {
  HeadRows first;
  int64_t batch_stride;
  int64_t head_stride;

  TS_PORTABLE HeadRows head(uint32_t batch, uint32_t head) const {
    HeadRows rows = first;
    rows.data += batch * batch_stride + head * head_stride;
    return rows;
  }
};

}  // namespace tilesieve
