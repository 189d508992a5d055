// What checks.h does, for neighborhood attention.
#pragma once

#include "attention/tensor_checks.h"
#include "tilesieve/neighborhood.h"

namespace tilesieve::attention {

Neighborhood checked_grid(GridAxes axes);

Problem checked_problem(const NeighborhoodInputs& inputs);
Gradients checked_gradients(const Problem& problem, const NeighborhoodInputs& inputs,
                            const NeighborhoodGradients& gradients);

WindowProduct checked_product(WindowProduct::Target target, GridAxes axes, NamedTensor queries,
                              NamedTensor keys, NamedTensor slots);

}  // namespace tilesieve::attention
