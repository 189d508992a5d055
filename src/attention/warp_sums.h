// The passes around the warp-level backward kernel that sums dQ, and their scratch.
#pragma once

#include "attention/problem.h"
#include "attention/sm80_params.h"
#include "runtime/carver.h"

namespace tilesieve::attention::warp {

// Provided that all rows turn out to be aligned.
bool may_sum_dq(const Problem& problem, bool deterministic);

class DqSums {
 public:
  DqSums(const Problem& problem, runtime::Carver& carver);

  const DqSquares& squares() const { return squares_; }

  // Zeroes the sums, and leaves each query's terms in the kernel's scratch.
  void open(const SweepParams& params, Stream stream) const;
  void close(const SweepParams& params, Stream stream) const;

 private:
  unsigned runs() const { return static_cast<unsigned>(problem_.batch * problem_.heads * squares_.runs); }

  const Problem& problem_;
  DqSquares squares_;
};

}  // namespace tilesieve::attention::warp
