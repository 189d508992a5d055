// The GPU back ends. Weights in the native order go to Blackwell's FP4 instructions. For the others Hopper's
// back end serves sm_90 unless the warp-level one is forced, which serves the rest.
#pragma once

#include <cstddef>

#include "moe/problem.h"

namespace tilesieve::moe::gpu {

// A benchmark may repeat the two matrix products alone, in the workspace that a whole call has left. For a
// few tokens those two kernels are the whole layer.
enum class Extent : std::uint8_t { kWholeLayer, kProductsAlone };

std::size_t workspace_bytes(const Layer& layer);
void forward(const Layer& layer, BFloat16Bits* out, Workspace workspace, Stream stream,
             Extent extent = Extent::kWholeLayer);

std::size_t workspace_bytes(const PaddedProduct& product);
void multiply(const PaddedProduct& product, Workspace workspace, Stream stream);

std::size_t workspace_bytes(const Routes& routes);
void route(DLDevice device, const Routes& routes, const PaddedPlan& plan, Workspace workspace, Stream stream);

void combine(DLDevice device, const Combination& combination, Stream stream);

// `sort` is the dispatch's middle step, and the workspace is that of its keys.
void plan(DLDevice device, const Dispatch& dispatch, const Sort& sort, Workspace workspace, Stream stream);
void pack(DLDevice device, const Departures& departures, Stream stream);

}  // namespace tilesieve::moe::gpu
