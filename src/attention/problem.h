// A checked attention call, as the back ends receive it.
#pragma once

#include <cstdint>
#include <optional>

#include "attention/pass_params.h"
#include "masks/window.h"
#include "runtime/element_type.h"
#include "tilesieve/attention.h"

namespace tilesieve::attention {

enum class MaskKind : std::uint8_t { kDense, kCausal, kIntervals, kNeighborhood };

// A [batch, tokens, heads, size] operand. Strides count elements.
struct Operand {
  void* data;
  std::int64_t batch_stride;
  std::int64_t token_stride;
  std::int64_t head_stride;
  std::int64_t channel_stride;
};

// A wide [batch, heads, queries] operand; `data` is null if it is absent.
struct RowOperand {
  void* data;
  std::int64_t batch_stride;
  std::int64_t head_stride;
  std::int64_t token_stride;
};

struct Problem {
  DLDevice device;
  ElementType element;
  int batch;
  int query_length;
  int key_length;
  int heads;
  int kv_heads;
  int head_size;
  int value_size;
  double scale;
  double softcap;  // 0 if off
  MaskKind mask_kind;
  MaskParams mask;
  Operand q;
  Operand k;
  Operand v;
  const void* sink;  // null if absent
  std::int64_t sink_stride;

  // For MaskKind::kNeighborhood, where both lengths are the grid's tokens.
  Neighborhood neighborhood = {};
  Operand extra_k = {};
  Operand extra_v = {};
  const void* bias = nullptr;  // wide and contiguous: [heads, neighborhood.offsets()]

  // In the forward pass only. If present, q, k, v and the extra keys and values are e4m3, and `element` is
  // the output's type.
  std::optional<Descales> fp8 = std::nullopt;
  int maxima_block = 0;  // keys in each block of Results::maxima; 0 if those are not wanted
  int spare_multiprocessors = 0;
  int most_queries_per_key = 0;  // 0 if unknown
};

struct Results {
  Operand out;
  RowOperand lse;
  BlockMaxima maxima = {};
};

struct Gradients {
  Operand d_out;
  RowOperand d_lse;
  Operand d_q;
  Operand d_k;
  Operand d_v;
  void* d_sink;  // null if not wanted
  bool deterministic;

  Operand d_extra_k = {};
  Operand d_extra_v = {};
  void* d_bias = nullptr;  // like the bias; null if not wanted
};

// One product of unfused neighborhood attention, which writes one of its three operands. `slots` has a
// channel for each key of a query's window, row by row. Those past a causal window's end are neither read nor
// written.
struct WindowProduct {
  enum class Target : std::uint8_t {
    kSlots,    // the dot product of the query and the key
    kQueries,  // the sum of a query's keys, each times its slot
    kKeys,     // the sum of a key's queries, each times its slot
  };

  DLDevice device;
  ElementType element;
  Target target;
  int batch;
  int heads;
  int size;
  Neighborhood neighborhood;  // with no extra or missing keys
  Operand queries;
  Operand keys;
  Operand slots;
};

}  // namespace tilesieve::attention
