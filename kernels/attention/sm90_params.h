// What the host passes to the Hopper attention kernels.
#pragma once

#include "attention/pass_params.h"
#include "attention/schedule.h"
#include "common/tensor_map.h"
#include "masks/mask.h"

namespace tilesieve {

inline constexpr int kSm90SharedBytes = 227 * 1024;

// How a dot product s becomes a base-2 logit.
enum class ScoreForm : cuda::std::uint8_t {
  kScaled,     // outer * s, where outer > 0 so that maxima and masks can work on s itself
  kPrescaled,  // outer * (inner * s), for a scale that is zero or negative
  kSoftcapped  // outer * tanh(inner * s)
};

struct ScoreScale {
  float inner;
  float outer;
};

struct ForwardParams {
  TensorMap q;
  TensorMap k;
  TensorMap v;
  TensorMap out;
  MaskParams mask;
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

struct BackwardParams {
  TensorMap q;
  TensorMap k;
  TensorMap v;
  TensorMap d_out;
  TensorMap d_k;
  TensorMap d_v;
  AlignedRows d_q;
  MaskParams mask;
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
