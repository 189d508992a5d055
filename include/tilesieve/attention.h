// Masked attention: out = softmax(scale * q k^T) v over the visible pairs.
#pragma once

#include <optional>

#include "tilesieve/core.h"
#include "tilesieve/mask.h"

namespace [[gnu::visibility("default")]] tilesieve {

// What float8_e4m3fn inputs are multiplied by: float32, broadcast to [batch, that input's heads]; 1 if
// absent.
struct DescaleFactors {
  std::optional<Tensor> q;
  std::optional<Tensor> k;
  std::optional<Tensor> v;
};

// Inputs may have any strides and alignment. "Wide" below is float32, or float64 beside float64 inputs.
// With q, k and v in float8_e4m3fn, `out` is bfloat16, and there is no backward pass.
struct AttentionInputs {
  Tensor q;                       // [batch, queries, heads, size]
  Tensor k;                       // [batch, keys, kv heads, size]; kv heads divides heads
  Tensor v;                       // [batch, keys, kv heads, value size]
  std::optional<Mask> mask;       // carries its own causality, so it excludes `causal`
  bool causal = false;            // query i sees keys up to i + keys - queries
  std::optional<double> scale;    // size^-0.5 if absent
  std::optional<double> softcap;  // scores become softcap * tanh(score / softcap)
  std::optional<Tensor> sink;     // wide [heads]: one more logit in every row's softmax, with no value
  DescaleFactors descale;
  std::optional<std::int64_t>
      block_maxima;  // asks for that output, in blocks of so many keys: 16, 32, 64, ...
  // Left to other streams. The Hopper kernels otherwise hold every one to their end, so that a transfer that
  // runs as a kernel cannot start.
  int spare_multiprocessors = 0;
  // About the most queries that see any one key, if known. It helps a backward pass with few keys to keep the
  // whole GPU busy to its end.
  int most_queries_per_key = 0;
};

// Contiguous when written; any strides when read by the backward pass.
struct AttentionOutputs {
  Tensor out;  // [batch, queries, heads, value size]; 0 in a row that sees no key
  Tensor lse;  // wide [batch, heads, queries]: ln of the softmax's denominator, the sink included
  // Wide [batch, heads, queries, ceil(keys / block)]: the largest visible score in each block of keys, scaled
  // and capped; -infinity if there is none. The backward pass ignores it.
  std::optional<Tensor> block_maxima;
};

struct AttentionGradients {
  Tensor d_out;                 // read; any strides
  std::optional<Tensor> d_lse;  // read; any strides
  Tensor d_q;                   // written, like the three below; contiguous
  Tensor d_k;
  Tensor d_v;
  std::optional<Tensor> d_sink;
  bool deterministic = false;  // demand the same bits on every run
};

std::size_t attention_forward_workspace(const AttentionInputs& inputs);
void attention_forward(const AttentionInputs& inputs, const AttentionOutputs& outputs, Workspace workspace,
                       Stream stream);

std::size_t attention_backward_workspace(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                                         const AttentionGradients& gradients);
void attention_backward(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                        const AttentionGradients& gradients, Workspace workspace, Stream stream);

}  // namespace tilesieve
