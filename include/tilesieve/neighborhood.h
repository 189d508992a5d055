// Neighborhood attention: each token of a grid attends to a window around it.
//
// Tensors are [batch, tokens, heads, size], with the grid's tokens in row-major order. Inputs may have any
// strides and alignment. "Wide" is float32, or float64 beside float64 inputs. The fused forward pass also
// takes float8_e4m3fn, as masked attention does.
#pragma once

#include <optional>
#include <span>

#include "tilesieve/attention.h"

namespace [[gnu::visibility("default")]] tilesieve {

// At a border the window slides inwards, and keeps its size.
struct GridAxis {
  std::int64_t length;
  std::int64_t window;        // times the dilation, at most the length
  std::int64_t stride = 1;    // so many queries share a window; at most the window
  std::int64_t dilation = 1;  // the distance between a window's keys
  bool causal = false;
};

using GridAxes = std::span<const GridAxis>;  // one to three, the slowest first

struct NeighborhoodInputs {
  Tensor q;  // [batch, tokens, heads, size]
  Tensor k;  // [batch, tokens, kv heads, size]; kv heads divides heads
  Tensor v;  // [batch, tokens, kv heads, value size]
  GridAxes axes;
  std::optional<double> scale;  // size^-0.5 if absent
  // Wide and contiguous [heads, 2 * window - 1 for each axis]. A scaled score gains the entry at
  // (key - query) / dilation + window - 1.
  std::optional<Tensor> bias;
  std::optional<Tensor> key_mask;    // bool [batch, tokens]; false for keys that no query sees
  std::optional<Tensor> extra_k;     // [batch, extra, kv heads, size]: keys that every query sees, unbiased
  std::optional<Tensor> extra_v;     // [batch, extra, kv heads, value size]
  std::optional<Tensor> extra_mask;  // bool [batch, extra]
  DescaleFactors descale;            // those of k and v serve the extra ones too
};

struct NeighborhoodGradients {
  Tensor d_out;                 // read; any strides
  std::optional<Tensor> d_lse;  // read; any strides
  Tensor d_q;                   // written, like all below; contiguous
  Tensor d_k;
  Tensor d_v;
  std::optional<Tensor> d_bias;     // if wanted
  std::optional<Tensor> d_extra_k;  // these two whenever there are extra keys
  std::optional<Tensor> d_extra_v;
  bool deterministic = false;  // demand the same bits on every run
};

std::size_t neighborhood_forward_workspace(const NeighborhoodInputs& inputs);
void neighborhood_forward(const NeighborhoodInputs& inputs, const AttentionOutputs& outputs,
                          Workspace workspace, Stream stream);

std::size_t neighborhood_backward_workspace(const NeighborhoodInputs& inputs, const AttentionOutputs& outputs,
                                            const NeighborhoodGradients& gradients);
void neighborhood_backward(const NeighborhoodInputs& inputs, const AttentionOutputs& outputs,
                           const NeighborhoodGradients& gradients, Workspace workspace, Stream stream);

// The unfused products, of which any two give the third's gradients. `scores` and `weights` have a slot for
// each key of a query's window, row by row; those past a causal window's end are neither read nor written.
// The last tensor is written, and is contiguous either as it stands or with its heads before its tokens.

// The number of slots.
std::int64_t neighborhood_window_keys(GridAxes axes);
// Each query's dot products with its keys.
void neighborhood_scores(GridAxes axes, const Tensor& q, const Tensor& k, const Tensor& scores,
                         Stream stream);
// For each query, the weighted sum of `v` over its keys.
void neighborhood_sum(GridAxes axes, const Tensor& weights, const Tensor& v, const Tensor& out,
                      Stream stream);
// For each key, the weighted sum of `q` over its queries.
void neighborhood_transposed_sum(GridAxes axes, const Tensor& weights, const Tensor& q, const Tensor& out,
                                 Stream stream);

}  // namespace tilesieve
