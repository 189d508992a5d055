// What the host passes to the Hopper attention kernels.
#pragma once

#include <cuda/std/type_traits>

#include "attention/grid_map.h"
#include "attention/pass_params.h"
#include "attention/schedule.h"
#include "attention/score_form.h"
#include "masks/neighborhood.h"

namespace tilesieve {

inline constexpr int kSm90SharedBytes = 227 * 1024;
inline constexpr int kSm90StoredRows = 16;  // each warp sends its own
inline constexpr int kSm90WideRows = 16;    // in a band of the wide kernel's summed operand

// What a kernel sums. kBackward makes all three gradients at once, and adds up dQ in no fixed order.
enum class Job : cuda::std::uint8_t { kForward, kBackward, kDq, kDk, kDv, kDkv };

TS_PORTABLE constexpr Side own_side(Job job) {
  return job == Job::kForward || job == Job::kDq ? Side::kQueries : Side::kKeys;
}

// Parameters depend on a mask's, since those say whether tiles are runs of tokens or boxes.
template <class Masks>
inline constexpr bool kIsOnGrid = cuda::std::is_same_v<Masks, NeighborhoodParams>;

template <class Masks>
using OperandMap = cuda::std::conditional_t<kIsOnGrid<Masks>, GridMap, TensorMap>;

TS_PORTABLE int query_count(const MaskParams& mask) { return mask.query_length; }
TS_PORTABLE int query_count(const NeighborhoodParams& mask) { return mask.grid.tokens(); }

// A result that is stored straight from registers.
struct ResultRows {
  AlignedRows main;
  AlignedRows extra;  // for a grid's extra keys
  int tokens;         // of `main`
  int size;
  // Null unless several streams share a KV head. Then each leaves its part here instead, in float32:
  // [streams, tokens, size].
  float* parts;
};

template <class Masks>
struct Sm90Inputs {
  OperandMap<Masks> q;
  OperandMap<Masks> k;
  OperandMap<Masks> v;
  Masks mask;
  Schedule schedule;
  int* next_ticket;  // zero at launch
  ScoreScale scores;
  Divisor heads_per_kv_head;
};

template <class Masks>
struct ForwardParams : Sm90Inputs<Masks> {
  OperandMap<Masks> out_map;
  ResultRows out;
  float* lse;
  Sinks sinks;
  Descales descales;
  BlockMaxima maxima;
};

template <class Masks>
struct GradientParams : Sm90Inputs<Masks> {
  OperandMap<Masks> d_out;
  QueryScratch scratch;
  ResultRows d_heads;  // dQ or dK
  ResultRows d_values;
  float scale;
};

template <class Params>
struct WideParams : Params {
  decltype(Params::q) summed;  // the operand whose rows are summed, in boxes of kSm90WideRows
};

template <class Masks>
struct BackwardParams : GradientParams<Masks> {
  OperandMap<Masks> d_k_map;
  OperandMap<Masks> d_v_map;
  AlignedRows d_q;
  int* next_to_close;  // zero at launch, like the next
  int* warps_done;     // [streams, key tiles]
};

}  // namespace tilesieve
