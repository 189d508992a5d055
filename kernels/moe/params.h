// What the host passes to the experts' kernels, and the shapes that both sides must know.
#pragma once

#include "common/divisor.h"
#include "moe/operands.h"
#include "moe/schedule.h"

namespace tilesieve::moe {

inline constexpr int kPassThreads = 256;  // in a block of any kernel but the products
inline constexpr int kPassColumns = kPassThreads * kOctetColumns;

// Block b ranks the routes of chunk b.
struct Ranking {
  Routes routes;
  Divisor top_k;
  int* histograms;  // [chunks][experts]; if null, each block counts all routes for itself
  int chunks;
  int chunk_routes;
};

// Where blocks that split an item meet. A block has two slots: for an item's head, and for any other part.
struct Joins {
  float* partial_sums;  // [blocks][2][kPanelRows * width]
  int* arrivals;        // [blocks][kPanelBands], zero between kernels
  int blocks;
};

struct PlanParams {
  Ranking ranking;
  int* route_rows;
  TileList list;
  Joins joins;
};

struct PaddedPlanParams {
  Ranking ranking;
  PaddedPlan plan;
};

struct ListTilesParams {
  Padding padding;
  TileList list;
  Joins joins;
};

inline constexpr int kMostChoicesRoutedInGather = 32;

struct GatherParams {
  PlanParams plan;
  TokenMatrix x;
  int columns;
  Divisor parts;         // blocks for each token
  ExpertNumbers scales;  // null data: tokens are copied as they are
  TokenOperand out;
};

struct ExpandParams {
  PaddedCodes codes;
  TileList list;
  int steps;
  TokenOperand out;
};

struct CombineParams {
  Combination combination;
  Divisor parts;
  bool plan_is_ready;  // it does not come from the kernel just ahead
};

struct ProductOutput {
  enum class Kind : int {
    kRows,           // the product itself
    kTokens,         // activated, for the next product
    kRoundedTokens,  // the same through NVFP4
    kCodes,          // activated and quantised, in the padded layout
  };

  Kind kind;
  int columns;  // those beyond are padding
  ExpertNumbers alphas[2];  // for the two sides of a twin

  BFloat16Bits* rows;
  int capacity;  // rows for each expert, or 0 if they lie as in the TokenOperand

  Activation activation;
  ExpertNumbers scales;
  TokenOperand tokens;
  PaddedCodes codes;
};

struct ProductParams {
  Product product;
  PackedMatrix weights;
  TokenOperand tokens;
  Joins joins;
  ProductOutput out;
  bool plan_is_ready;  // so weights may be fetched while the kernel ahead still runs
  bool admit_late;
  bool evict;
};

// A product kernel's pipeline.
struct TileShape {
  int width;   // the most tokens
  int stages;  // steps in shared memory
  int bands;   // for each warpgroup
  int resident;  // blocks that fit on an SM
  int cluster;   // blocks that share their tokens
  int batch;     // instructions in a wgmma group
  int pending;

  TS_PORTABLE constexpr int warpgroups() const { return kPanelBands / bands; }

  // Those that are wider have work enough for every block, and no registers to spare.
  TS_PORTABLE constexpr bool can_split_steps() const { return width <= 64; }

  TS_PORTABLE constexpr int shared_bytes() const {
    constexpr int kForBarriersAndWorks = 1024;
    const int tokens = width / kGroupRows * static_cast<int>(sizeof(TokenGroup));
    const int weights = sizeof(Codes) + sizeof(Positions) + sizeof(Scales);
    return stages * (tokens + weights) + warpgroups() * width * kBandRows * 2 + kForBarriersAndWorks;
  }
};

}  // namespace tilesieve::moe
