#include "moe/direct.h"

#include <algorithm>
#include <bit>

#include "moe/chain.h"
#include "moe/direct_params.h"
#include "runtime/carver.h"

namespace tilesieve::moe::direct {
namespace {

// With more tokens, or more bytes read twice, the tiles were measured to be as quick.
constexpr int kMostTokens = 4;
constexpr double kMostRepeatedBytes = 8e6;

constexpr int kMostHidden = 32768;  // a token lies in shared memory

// To expect, for the experts that several tokens choose.
double repeated_bytes(const Layer& layer) {
  const Routes& routes = layer.routes;
  const double repeats = 0.5 * routes.count() * (routes.count() - routes.top_k) / layer.total_experts;
  const auto steps = [](const PackedMatrix& weights) { return 1.0 * weights.panels * weights.steps; };
  return repeats * (steps(layer.gate_up) + steps(layer.down)) * kStepWeightBytes;
}

// Each part takes `warps` more warps in each block. Short parts end sooner, unless they must queue for an SM.
DirectMatrix shared_out(const PackedMatrix& weights, int blocks, int warps, int sm_count) {
  constexpr int kMostPartSteps = 16;
  constexpr int kFewestWarpsPerSm = 7;
  constexpr int kMostWarpsPerSm = 64;
  const int part_warps = blocks * warps;
  const unsigned wanted =
      std::max(ceil_div(weights.steps, kMostPartSteps), ceil_div(kFewestWarpsPerSm * sm_count, part_warps));
  const int most = std::min(
      {kMostWarpsPerSm * sm_count / part_warps, kMostDirectWarps / warps, kMostDirectParts, weights.steps});
  return {weights, std::max(std::min(static_cast<int>(std::bit_ceil(wanted)), most), 1)};
}

BFloat16Bits* carve_inner(runtime::Carver& carver, const Layer& layer) {
  return carver.take<BFloat16Bits>(int64_t{layer.routes.count()} * layer.down.steps * kStepColumns);
}

}  // namespace

bool suits(const Layer& layer) {
  const Routes& routes = layer.routes;
  return layer.order == WeightOrder::kGeneral && !layer.arrivals && layer.hidden <= kMostHidden &&
         routes.count() > 0 && routes.top_k <= kMostDirectWarps && routes.tokens <= kMostTokens &&
         repeated_bytes(layer) <= kMostRepeatedBytes;
}

std::size_t workspace_bytes(const Layer& layer) {
  runtime::Carver carver;
  carve_inner(carver, layer);
  return carver.bytes();
}

void forward(const Layer& layer, BFloat16Bits* out, Workspace workspace, Stream stream) {
  const gpu::Chain chain(layer.device, stream);
  const Routes& routes = layer.routes;
  const int bands = layer.down.steps * kStepBlocks;  // those of padding write the zeros that a step needs
  const int strips = ceil_div(layer.hidden, kBandRows) * kBandStrips;
  runtime::Carver carver(workspace.data);
  const DirectParams params = {
      .routes = routes,
      .top_k = routes.top_k,
      .route_weights = layer.route_weights,
      .x = layer.x,
      .hidden = layer.hidden,
      .gate_up = shared_out(layer.gate_up, bands * routes.count(), kBandStrips, chain.sm_count()),
      .down = shared_out(layer.down, strips * routes.tokens, routes.top_k, chain.sm_count()),
      .gate_up_alphas = {layer.gate_alphas, layer.up_alphas},
      .down_alphas = layer.down_alphas,
      .input_scales = layer.input_scales,
      .inner_scales = layer.inner_scales,
      .activation = layer.activation,
      .inner = carve_inner(carver, layer),
      .out = out};

  chain.launch(kDirectGateUp, bands, routes.count(), 32 * kBandStrips * params.gate_up.parts,
               params.gate_up.padded_columns() * sizeof(BFloat16Bits), params);
  chain.launch(kDirectDown, strips, routes.tokens, 32 * routes.top_k * params.down.parts, 0, params);
}

}  // namespace tilesieve::moe::direct
