// Turns the public arguments into what the back ends take, or throws InvalidArgument.
#pragma once

#include "attention/tensor_checks.h"

namespace tilesieve::attention {

Problem checked_problem(const AttentionInputs& inputs);
Results checked_results(const Problem& problem, const AttentionOutputs& outputs, Access access);
// The problem as the backward pass takes it.
Problem differentiable(Problem problem);
Gradients checked_gradients(const Problem& problem, const AttentionGradients& gradients);

inline OperandShape key_shape(const Problem& problem, int keys) {
  return {problem.batch, keys, problem.kv_heads, problem.head_size};
}

inline OperandShape value_shape(const Problem& problem, int keys) {
  return {problem.batch, keys, problem.kv_heads, problem.value_size};
}

}  // namespace tilesieve::attention
