// The order in which persistent blocks take their work.
#pragma once

#include "common/portable.h"

namespace tilesieve {

// A query tile in the forward pass, a key tile in the backward pass.
struct alignas(16) WorkItem {
  int batch;
  int head;  // the first of the item's query heads
  int kv_head;
  int tile;  // negative when no work is left
};

// Blocks draw numbered tickets. A stream is a batch entry and the query heads that an item spans. Streams are
// taken in sections whose data fit in L2 together; within a section tiles go by rank, the heaviest first.
//
// The order is a fixed function of the mask, and a block works on its tickets in the order drawn. So an item may
// wait for items with lower tickets, as summing dQ in turn needs, however few blocks are resident.
struct Schedule {
  int tiles;  // of each stream
  int streams;
  int streams_per_batch;
  int heads_per_stream;
  int heads_per_kv_head;
  int section_streams;
  int tail_streams;  // the last section is larger, so that light tiles are left to fill in around heavy ones

  struct Place {
    int batch;
    int head;
    int rank;
  };

  TS_PORTABLE int tickets() const { return streams * tiles; }

  TS_PORTABLE Place place(int ticket) const {
    const int body = streams - tail_streams;
    const int passed = ticket / tiles;
    const int first = passed < body ? passed - passed % section_streams : body;
    const int width = passed < body ? lesser(section_streams, body - first) : tail_streams;
    const int within = ticket - first * tiles;
    const int stream = first + within % width;
    return {stream / streams_per_batch, stream % streams_per_batch * heads_per_stream, within / width};
  }
};

}  // namespace tilesieve
