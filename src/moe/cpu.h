// The CPU back end. A token's result depends neither on the other tokens nor on the number of threads.
#pragma once

#include <cstddef>

#include "moe/problem.h"

namespace tilesieve::moe::cpu {

std::size_t workspace_bytes(const Layer& layer);
void forward(const Layer& layer, BFloat16Bits* out, Workspace workspace);

// Reads the counts: only live rows take room.
std::size_t workspace_bytes(const PaddedProduct& product);
void multiply(const PaddedProduct& product, Workspace workspace);

void combine(const Combination& combination);

void plan(const Dispatch& dispatch);
void pack(const Departures& departures);

}  // namespace tilesieve::moe::cpu
