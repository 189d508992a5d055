// A checked attention call, as the back ends receive it.
#pragma once

#include <cstdint>

#include "masks/mask.h"
#include "runtime/element_type.h"
#include "tilesieve/attention.h"

namespace tilesieve::attention {

enum class MaskKind : std::uint8_t { kDense, kCausal, kIntervals };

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
};

struct Results {
  Operand out;
  RowOperand lse;
};

struct Gradients {
  Operand d_out;
  RowOperand d_lse;
  Operand d_q;
  Operand d_k;
  Operand d_v;
  void* d_sink;  // null if not wanted
  bool deterministic;
};

}  // namespace tilesieve::attention
