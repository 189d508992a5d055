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

// Parameters depend on a mask's, since those say whether tiles are runs of tokens or boxes.
template <class Masks>
inline constexpr bool kIsOnGrid = cuda::std::is_same_v<Masks, NeighborhoodParams>;

template <class Masks>
using OperandMap = cuda::std::conditional_t<kIsOnGrid<Masks>, GridMap, TensorMap>;

TS_PORTABLE int query_count(const MaskParams& mask) { return mask.query_length; }
TS_PORTABLE int query_count(const NeighborhoodParams& mask) { return mask.grid.tokens(); }

template <class Masks>
struct ForwardParams {
  OperandMap<Masks> q;
  OperandMap<Masks> k;
  OperandMap<Masks> v;
  OperandMap<Masks> out;
  Masks mask;
  Schedule schedule;
  int* next_ticket;
  float* lse;
  Sinks sinks;
  ScoreScale scores;
  Divisor heads_per_kv_head;
};

// Ticket counters, on separate cache lines. Zero at launch.
struct BackwardProgress {
  alignas(128) int next_item;
  alignas(128) int next_to_close;
};

template <class Masks>
struct BackwardParams {
  OperandMap<Masks> q;
  OperandMap<Masks> k;
  OperandMap<Masks> v;
  OperandMap<Masks> d_out;
  OperandMap<Masks> d_k;
  OperandMap<Masks> d_v;
  AlignedRows d_q;
  Masks mask;
  Schedule schedule;
  QueryScratch scratch;
  BackwardProgress* progress;
  int* warps_done;  // [streams, key tiles]; zero at launch
  // Null unless several streams share a KV head. Then each leaves its part of dK and dV here, in float32:
  // [2, streams, keys, size].
  float* dkv_parts;
  ScoreScale scores;
  float scale;
  Divisor heads_per_kv_head;
};

}  // namespace tilesieve
