// What a decoding call has to do, as both back ends see it: which rows of Q are packed together, which keys
// they see, and where those keys lie.
#pragma once

#include "masks/intervals.h"

namespace tilesieve::attention::decode {

using TileMask = IntervalMask<planned_query_tile(0), kIntervalKeyTile>;

// A query sees the keys less than `left` behind it and less than `right` ahead. Both are at least 1, and at
// most the capacity and the number of queries, at which they hide nothing.
struct Reach {
  int left;
  int right;
};

// The queries of one batch entry, whose last is level with the last used key.
struct Sequence {
  int length;
  int queries;
  Reach reach;

  TS_PORTABLE Range keys_seen_by(Range some_queries) const {
    const int offset = length - queries;
    return {greater(some_queries.begin + offset - reach.left + 1, 0),
            clamped(some_queries.end - 1 + offset + reach.right, 0, length)};
  }

  TS_PORTABLE Range queries_seeing(int used_key, Range among) const {
    const int level = used_key - length + queries;
    return {greater(level - reach.right + 1, among.begin), lesser(level + reach.left, among.end)};
  }
};

// Without a page table, each batch entry is one page. Strides count entries.
struct Cache {
  const int* lengths;  // null if all of the capacity is used
  int64_t length_stride;
  const int* page_table;
  int64_t table_batch_stride;
  int64_t table_page_stride;
  int capacity;
  int pages;
  Divisor page_size;

  TS_PORTABLE int length(int batch) const {
    return lengths == nullptr ? capacity : clamped(lengths[batch * length_stride], 0, capacity);
  }

  // Any number may come of it.
  TS_PORTABLE int page(int batch, int key) const {
    if (page_table == nullptr) return batch;
    return page_table[batch * table_batch_stride + key / page_size * table_page_stride];
  }

  TS_PORTABLE bool has(int page) const { return 0 <= page && page < pages; }
};

// Some rows of one pack, which meet their keys together.
struct Strand {
  int batch;
  int first_head;
  int first_row;
};

// A pack is the query heads that share a KV head and a mask. Its rows are their queries, head by head within
// each query. Strands are numbered by batch entry, then pack, then row.
struct Packing {
  Divisor heads;  // of a pack
  Divisor rows;   // of a pack
  Divisor packs;  // of a batch entry
  Divisor strand_rows;
  Divisor strands;  // of a pack

  TS_PORTABLE int query(int row) const { return row / heads; }
  TS_PORTABLE int head(const Strand& strand, int row) const { return strand.first_head + row % heads; }

  TS_PORTABLE Range queries(const Strand& strand) const {
    return {query(strand.first_row), query(lesser<int>(strand.first_row + strand_rows, rows) - 1) + 1};
  }

  TS_PORTABLE Strand strand(int index) const {
    const int pack = index / strands;
    return {pack / packs, pack % packs * heads, index % strands * strand_rows};
  }
};

struct Work {
  Cache cache;
  Reach reach;
  Packing packing;
  MaskParams mask;  // has no planes if there is none

  TS_PORTABLE Sequence sequence(int batch) const { return {cache.length(batch), mask.query_length, reach}; }
  TS_PORTABLE TileMask mask_of(const Strand& strand) const { return {mask, strand.batch, strand.first_head}; }

  // A strand's rows divide a tile's queries, so it lies in one tile.
  TS_PORTABLE int query_tile(const Strand& strand) const {
    return packing.query(strand.first_row) / TileMask::kQueryTile;
  }

  // Those that its tile of queries sees, the mask aside.
  TS_PORTABLE Range keys(const Strand& strand) const {
    const LinearTiling<TileMask::kQueryTile> queries = {mask.query_length};
    return sequence(strand.batch).keys_seen_by(queries.tokens(query_tile(strand)));
  }
};

// The tiles that hold some keys.
template <int kTile>
TS_PORTABLE Range tiles_over(Range keys) {
  return keys.empty() ? Range{0, 0} : Range{keys.begin / kTile, ceil_div(keys.end, kTile)};
}

}  // namespace tilesieve::attention::decode
