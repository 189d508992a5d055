// What the host passes to the experts' kernels, and the shapes that both sides must know.
#pragma once

#include "common/divisor.h"
#include "common/tensor_map.h"
#include "moe/dispatch.h"
#include "moe/operands.h"
#include "moe/schedule.h"
#include "moe/tile_shape.h"

namespace tilesieve::moe {

inline constexpr int kPassThreads = 256;  // in a block of any kernel but the products
inline constexpr int kPassColumns = kPassThreads * kOctetColumns;
inline constexpr int kBandThreads = 32 * kBandStrips;

// Block b ranks the routes of chunk b.
struct Ranking {
  Routes routes;
  Divisor top_k;
  int* histograms;  // [chunks][experts]; if null, each block counts all routes for itself
  int chunks;
  int chunk_routes;
};

// Where blocks that split an item meet.
struct Joins {
  float* partial_sums;  // [blocks][kPanelRows * width]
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

struct SortParams {
  Ranking ranking;
  int* counts;
  int* places;
};

struct ListTilesParams {
  Padding padding;
  TileList list;
  Joins joins;
};

inline constexpr int kMostChoicesRoutedInGather = 32;

// Memory would idle while a few tokens are routed, so extra blocks bring the first weights into L2.
struct Lookahead {
  PackedMatrix weights;
  int blocks;
  int steps;  // for each of them
};

struct GatherParams {
  PlanParams plan;
  TokenMatrix x;
  int columns;
  int span;              // columns for each block
  Divisor parts;         // blocks for each token
  ExpertNumbers scales;  // null data: tokens are copied as they are
  TokenOperand out;
  Lookahead lookahead;
};

struct ExpandParams {
  PaddedCodes codes;
  TileList list;
  int steps;
  TokenOperand out;
};

struct ReceiveParams {
  Arrivals arrivals;
  const int* route_rows;
  TokenOperand out;
};

struct CombineParams {
  Combination combination;
  Divisor parts;
  bool plan_is_ready;  // it does not come from the kernel just ahead
};

struct ProductOutput {
  enum class Kind : cuda::std::uint8_t {
    kRows,           // the product itself
    kTokens,         // activated, for the next product
    kRoundedTokens,  // the same through NVFP4
    kCodes,          // activated and quantised, in the padded layout
  };

  TensorMap row_groups;  // `rows` for Hopper's copy engine, in boxes of a band by a group
  Kind kind;
  int columns;              // those beyond are padding
  ExpertNumbers alphas[2];  // for the two sides of a twin

  BFloat16Bits* rows;
  int capacity;  // rows for each expert, or 0 if they lie as in the TokenOperand

  Activation activation;
  ExpertNumbers scales;
  TokenOperand tokens;
  PaddedCodes codes;
};

// Memory would idle between two products, so each block of the first brings into L2 what its successor will
// start with.
struct NextProduct {
  Product product;
  PackedMatrix weights;
  int steps;  // at most; 0 if no product follows
};

struct ProductParams {
  Product product;
  PackedMatrix weights;
  TokenOperand tokens;
  Joins joins;
  ProductOutput out;
  NextProduct next;
  bool plan_is_ready;  // so weights may be fetched while the kernel ahead still runs
};

}  // namespace tilesieve::moe
