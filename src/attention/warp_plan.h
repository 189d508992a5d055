// What a warp-level launch decides: the kernel, the own tiles, and how many others make a stage.
#pragma once

#include "attention/warp_variants.h"

namespace tilesieve::attention::warp {

struct Tokens {
  int batch;
  int heads;  // of the own side
  int own_length;
  int other_length;
  MaskParams mask;
  Neighborhood grid;
};

struct Plan {
  SweepVariant variant;
  WalkParams walk;
  std::int64_t shared_bytes;

  runtime::Launch launch() const;
};

// Fills in the demand's rank and narrowness.
Plan make_plan(Demand demand, const Tokens& tokens, const runtime::Device& device);

}  // namespace tilesieve::attention::warp
