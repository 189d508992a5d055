// Turns the public arguments into what the back ends take, or throws InvalidArgument.
#pragma once

#include "attention/problem.h"

namespace tilesieve::attention {

enum class Access : std::uint8_t { kRead, kWrite };

Problem checked_problem(const AttentionInputs& inputs);
Results checked_results(const Problem& problem, const AttentionOutputs& outputs, Access access);
Gradients checked_gradients(const Problem& problem, const AttentionInputs& inputs,
                            const AttentionGradients& gradients);

}  // namespace tilesieve::attention
