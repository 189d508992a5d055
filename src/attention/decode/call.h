// A checked decoding call, as the back ends receive it.
#pragma once

#include "attention/decode/work.h"
#include "attention/problem.h"

namespace tilesieve::attention::decode {

struct Call {
  Problem problem;  // its key length is the capacity, and the batch axis of k and v counts pages
  Cache cache;
  Reach reach;

  // The same as a call of attention over sequences.
  static Call of(const Problem& problem);

  bool is_masked() const { return problem.mask_kind == MaskKind::kIntervals; }
  bool shares_kv() const;
  std::int64_t rows() const { return std::int64_t{problem.batch} * problem.heads * problem.query_length; }
  int pack_heads() const;

  // For a call with some rows. `strand_rows` divides a tile's queries.
  Work work(int strand_rows) const;
};

}  // namespace tilesieve::attention::decode
