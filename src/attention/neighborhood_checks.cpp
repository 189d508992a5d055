#include "attention/neighborhood_checks.h"

#include <array>

#include "attention/checks.h"
#include "runtime/check.h"

namespace tilesieve::attention {
namespace {

using runtime::require;
using runtime::stride;

void check_axis(const GridAxis& axis, std::size_t index) {
  const auto& [length, window, step, dilation, causal] = axis;
  require(window >= 1, "window is ", window, " on axis ", index, ", but must be at least 1");
  require(dilation >= 1, "dilation is ", dilation, " on axis ", index, ", but must be at least 1");
  require(step >= 1 && step <= window, "stride is ", step, " on axis ", index,
          ", but must be from 1 to the window, ", window);
  require(window <= length / dilation, "window is ", window, " and dilation is ", dilation, " on axis ",
          index, ", but their product must be at most the axis's length, ", length);
}

void check_tokens(const char* name, int tokens, const Neighborhood& grid) {
  require(tokens == grid.tokens(), name, " has ", tokens, " tokens, but the grid has ", grid.tokens());
}

void* checked_like_bias(NamedTensor given, const Problem& problem, GridAxes axes) {
  std::array<std::int64_t, 1 + kGridAxes> sizes = {problem.heads};
  std::ranges::transform(axes, sizes.begin() + 1, [](const GridAxis& axis) { return 2 * axis.window - 1; });
  void* data = TensorChecks(problem).wide(given, {{sizes.data(), 1 + axes.size()}}, Access::kRead);
  require(runtime::is_contiguous(given.tensor), given.name, " must be contiguous");
  return data;
}

KeyPresence checked_presence(NamedTensor given, const Problem& problem, int keys) {
  const std::int64_t sizes[] = {problem.batch, keys};
  return {TensorChecks(problem).flags(given, {sizes}), stride(given.tensor, 0), stride(given.tensor, 1)};
}

void set_extra_keys(Problem& problem, const NeighborhoodInputs& inputs) {
  require(inputs.extra_k.has_value() == inputs.extra_v.has_value(),
          "extra_k and extra_v must be given together");
  require(inputs.extra_k || !inputs.extra_mask, "extra_mask is given, but there is no extra_k");
  if (!inputs.extra_k) return;

  const TensorChecks checks(problem);
  const int keys = checked_shape({"extra_k", *inputs.extra_k}).tokens;
  problem.extra_k = checks.operand({"extra_k", *inputs.extra_k}, key_shape(problem, keys), Access::kRead);
  problem.extra_v = checks.operand({"extra_v", *inputs.extra_v}, value_shape(problem, keys), Access::kRead);
  problem.neighborhood.extra_keys = keys;
  if (inputs.extra_mask) {
    problem.neighborhood.extra_presence = checked_presence({"extra_mask", *inputs.extra_mask}, problem, keys);
  }
}

// For a tensor whose rank has been checked.
bool is_contiguous_heads_first(Tensor tensor) {
  std::int64_t sizes[] = {tensor.shape[0], tensor.shape[2], tensor.shape[1], tensor.shape[3]};
  std::int64_t strides[] = {stride(tensor, 0), stride(tensor, 2), stride(tensor, 1), stride(tensor, 3)};
  tensor.shape = sizes;
  tensor.strides = strides;
  return runtime::is_contiguous(tensor);
}

}  // namespace

Neighborhood checked_grid(GridAxes axes) {
  require(!axes.empty() && axes.size() <= kGridAxes, "the grid has ", axes.size(),
          " axes, but must have 1 to ", kGridAxes);
  Neighborhood grid;
  for (std::size_t index = 0; index < axes.size(); ++index) {
    const GridAxis& axis = axes[index];
    check_axis(axis, index);
    require(axis.length <= kMaxGridTokens / grid.tokens(), "axis ", index, " has length ", axis.length,
            ", which takes the grid past the limit of ", kMaxGridTokens, " tokens");
    grid.axes[axes.size() - 1 - index] = {static_cast<int>(axis.length), static_cast<int>(axis.window),
                                          static_cast<int>(axis.stride), static_cast<int>(axis.dilation),
                                          axis.causal};
  }
  return grid;
}

Problem checked_problem(const NeighborhoodInputs& inputs) {
  const Neighborhood grid = checked_grid(inputs.axes);
  Problem problem = checked_problem(AttentionInputs{
      .q = inputs.q, .k = inputs.k, .v = inputs.v, .scale = inputs.scale, .descale = inputs.descale});
  check_tokens("q", problem.query_length, grid);
  check_tokens("k", problem.key_length, grid);
  problem.mask_kind = MaskKind::kNeighborhood;
  problem.neighborhood = grid;
  if (inputs.bias) problem.bias = checked_like_bias({"bias", *inputs.bias}, problem, inputs.axes);
  if (inputs.key_mask) {
    problem.neighborhood.grid_presence =
        checked_presence({"key_mask", *inputs.key_mask}, problem, grid.tokens());
  }
  set_extra_keys(problem, inputs);
  return problem;
}

Gradients checked_gradients(const Problem& problem, const NeighborhoodInputs& inputs,
                            const NeighborhoodGradients& gradients) {
  const auto& [d_out, d_lse, d_q, d_k, d_v, d_bias, d_extra_k, d_extra_v, deterministic] = gradients;
  Gradients checked = checked_gradients(problem, {d_out, d_lse, d_q, d_k, d_v, std::nullopt, deterministic});
  if (d_bias) {
    require(inputs.bias.has_value(), "d_bias is given, but there is no bias");
    checked.d_bias = checked_like_bias({"d_bias", *d_bias}, problem, inputs.axes);
  }
  const bool extra = inputs.extra_k.has_value();
  require(d_extra_k.has_value() == extra && d_extra_v.has_value() == extra,
          "d_extra_k and d_extra_v must be given if extra_k is, and only then");
  if (extra) {
    const TensorChecks checks(problem);
    const int keys = problem.neighborhood.extra_keys;
    checked.d_extra_k = checks.operand({"d_extra_k", *d_extra_k}, key_shape(problem, keys), Access::kWrite);
    checked.d_extra_v = checks.operand({"d_extra_v", *d_extra_v}, value_shape(problem, keys), Access::kWrite);
  }
  return checked;
}

WindowProduct checked_product(WindowProduct::Target target, GridAxes axes, NamedTensor queries,
                              NamedTensor keys, NamedTensor slots) {
  using enum WindowProduct::Target;
  const Neighborhood grid = checked_grid(axes);
  const NamedTensor leader = target == kQueries ? keys : queries;
  const TensorChecks checks(leader);
  const OperandShape shape = checked_shape(leader);
  check_tokens(leader.name, shape.tokens, grid);

  const auto operand = [&](NamedTensor given, WindowProduct::Target role, int channels) {
    const Operand checked =
        checks.operand(given, {shape.batch, shape.tokens, shape.heads, channels}, Access::kRead);
    require(role != target || runtime::is_contiguous(given.tensor) || is_contiguous_heads_first(given.tensor),
            given.name, " is written, so it must be contiguous, with its heads before or after its tokens");
    return checked;
  };
  return {.device = checks.device(),
          .element = checks.element(),
          .target = target,
          .batch = shape.batch,
          .heads = shape.heads,
          .size = shape.channels,
          .neighborhood = grid,
          .queries = operand(queries, kQueries, shape.channels),
          .keys = operand(keys, kKeys, shape.channels),
          .slots = operand(slots, kSlots, grid.window_keys())};
}

}  // namespace tilesieve::attention
