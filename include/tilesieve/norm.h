// RMSNorm and PolyNorm over the last axis, with their fused and grouped forms.
//
// Every tensor shaped like x has its dtype and device, a last axis of 1 to 2^24 elements with stride 1, and
// leading axes with any strides. Arithmetic is in float32, or float64 for float64, which only the CPU takes.
// Parameters are contiguous, and have x's dtype or, beside a 16-bit x, float32. Their gradients are like
// them, and the same from run to run. No result may overlap another tensor. No call waits for the device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "tilesieve/core.h"

namespace [[gnu::visibility("default")]] tilesieve {

// out = weight * x / sqrt(mean(x^2) + eps)
struct RmsNorm {
  Tensor x;
  std::optional<Tensor> weight;  // [width]
  double eps = 1e-6;
};

// The norm is then taken of the sum, once that has been rounded to x's dtype.
struct Residual {
  Tensor addend;
  Tensor sum;  // written
};

void rms_norm_forward(const RmsNorm& norm, const std::optional<Residual>& residual, const Tensor& out,
                      Stream stream);

// After a fused add, x is the sum that it wrote, and d_x is the gradient of both addends.
struct RmsNormGradients {
  Tensor d_out;
  std::optional<Tensor> d_sum;
  Tensor d_x;                      // written
  std::optional<Tensor> d_weight;  // written
};

// Enough for a backward pass with d_weight. One without needs none.
std::size_t rms_norm_backward_workspace(const Tensor& x);

void rms_norm_backward(const RmsNorm& norm, const RmsNormGradients& gradients, Workspace workspace,
                       Stream stream);

// Gives each row an expert, by one of `offsets` and `ids`. Integers are contiguous int32 or int64. A row with
// no expert is never read, has no share in any gradient, and gets zeros.
struct ExpertRows {
  // [groups]: where each group of consecutive rows ends. Group g has expert first_expert + g.
  std::optional<Tensor> offsets;
  std::int64_t first_expert = 0;

  // One for each row, in any shape; negative for none. The forward pass only.
  std::optional<Tensor> ids;
  std::optional<Tensor> expert_map;  // [ids]: the expert that each id stands for; negative for none

  bool write_zeros = true;  // false: the forward pass leaves such rows as they are
};

// With n(v) = v / sqrt(mean(v^2) + eps), and c(v) for v limited to [-clamp, clamp]:
//   out = c((weight[0] n(c(x)^3) + weight[1] n(c(x)^2) + weight[2] n(c(x)) + bias) * c(mul) * score)
struct PolyNorm {
  Tensor x;
  std::optional<Tensor> mul;
  Tensor weight;  // [3], or [experts, 3] with `experts`
  Tensor bias;    // one element, or one for each expert, in any shape and with weight's dtype
  double eps = 1e-6;
  std::optional<ExpertRows> experts;
  std::optional<Tensor> scores;  // one for each row, in any shape; contiguous, in the arithmetic's type
  std::optional<double> clamp;
};

void poly_norm_forward(const PolyNorm& norm, const Tensor& out, Stream stream);

// All but d_out are written.
struct PolyNormGradients {
  Tensor d_out;
  Tensor d_x;
  std::optional<Tensor> d_mul;     // if and only if there is a mul
  std::optional<Tensor> d_weight;  // this and d_bias come together
  std::optional<Tensor> d_bias;
  std::optional<Tensor> d_scores;
};

// Enough for a backward pass with d_weight and d_bias. One without needs none.
std::size_t poly_norm_backward_workspace(const Tensor& x);

void poly_norm_backward(const PolyNorm& norm, const PolyNormGradients& gradients, Workspace workspace,
                        Stream stream);

}  // namespace tilesieve
