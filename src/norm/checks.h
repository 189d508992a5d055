// Turns the arguments of a norm into a Problem, or says what is wrong with them.
#pragma once

#include "norm/problem.h"
#include "tilesieve/norm.h"

namespace tilesieve::norm {

Extent checked_extent(const Tensor& x);

Problem checked(const RmsNorm& norm, const std::optional<Residual>& residual, const Tensor& out);
Problem checked(const RmsNorm& norm, const RmsNormGradients& gradients);
Problem checked(const PolyNorm& norm, const Tensor& out);
Problem checked(const PolyNorm& norm, const PolyNormGradients& gradients);

// The debug switch's check of offsets and ids. It waits for the stream.
void check_routing_values(const Problem& problem, const ExpertRows& experts, Stream stream);

}  // namespace tilesieve::norm
