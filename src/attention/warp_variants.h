// The compile-time variants of the warp-level attention kernels.
#pragma once

#include <compare>
#include <vector>

#include "attention/problem.h"
#include "attention/sm80_params.h"
#include "runtime/kernel.h"

namespace tilesieve::attention::warp {

// What a call asks of a kernel.
struct Demand {
  Sweep sweep;
  ElementType element;
  int head_size;
  int value_size;
  MaskKind mask;
  int rank = 0;         // of a neighborhood's grid
  bool narrow = false;  // so few others for each token that moving them takes longer than multiplying
  ScoreForm score_form = ScoreForm::kScaled;
  bool biased = false;
  bool records_maxima = false;
  int piece_bytes = 16;
  bool sums_dq = false;  // only if can_sum_dq
};

struct SweepVariant {
  SweepShape shape;
  ElementType element;
  MaskKind mask;
  int rank;
  ScoreForm score_form;
  bool records_maxima;

  auto operator<=>(const SweepVariant&) const = default;

  runtime::KernelSpec spec() const;
};

// Whether a kernel that owns keys can take all five products.
bool can_sum_dq(const Demand& demand, int max_shared_bytes);

// Throws Unsupported if even the smallest tiles of such wide heads need more shared memory.
SweepVariant variant_for(const Demand& demand, int max_shared_bytes);

// For a narrow demand whose others all fit in one stage.
SweepShape in_one_stage(SweepShape shape, const Demand& demand);

// Those of the commonest calls. Any head size has kernels, so there are too many to list.
std::vector<runtime::KernelSpec> kernel_specs(int compute_capability);

}  // namespace tilesieve::attention::warp
