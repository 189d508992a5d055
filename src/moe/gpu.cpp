// Lays out each operator's scratch memory, and puts its kernels in order.
#include "moe/gpu.h"

#include <algorithm>

#include "moe/chain.h"
#include "moe/direct.h"
#include "moe/gpu_plan.h"
#include "runtime/carver.h"
#include "runtime/check.h"

namespace tilesieve::moe::gpu {
namespace {

using runtime::Carver;

// For each SM: what memory delivers while one kernel hands over to the next.
constexpr int kPrefetchedSteps = 8;

// Whole warps, for a block that takes a row in pieces of `piece` columns.
int threads_for(int columns, int piece) { return std::min(ceil_div(columns, 32 * piece) * 32, kPassThreads); }

// Up to this many, it is quicker for each block to count all routes than to wait for another kernel.
constexpr int kMostRoutesRecounted = 2048;

Ranking carve_ranking(Carver& carver, const Routes& routes) {
  constexpr int kMostChunks = 128;
  const int chunk_routes = std::max(ceil_div(routes.count(), kMostChunks * kPassThreads), 1) * kPassThreads;
  const int chunks = std::max(ceil_div(routes.count(), chunk_routes), 1);
  const bool recounted = routes.count() <= kMostRoutesRecounted;
  return {routes, routes.top_k, recounted ? nullptr : carver.take<int>(int64_t{chunks} * routes.experts),
          chunks, chunk_routes};
}

TokenOperand carve_tokens(Carver& carver, const Tiling& tiling, const PackedMatrix& weights) {
  const int groups = tiling.most_groups();
  return {carver.take<std::byte>(int64_t{weights.steps} * groups * tiling.shape().group_bytes()), groups};
}

// What any grouped product needs.
struct ProductScratch {
  TileList list;
  Joins joins;
  TokenOperand tokens;

  ProductScratch(Carver& carver, const Tiling& tiling, const PackedMatrix& weights)
      : list{carver.take<int>(1), carver.take<ExpertRows>(tiling.most_tiles()), tiling.shape().width},
        joins{carver.take<float>(int64_t{tiling.joining_blocks()} * kPanelRows * tiling.shape().width),
              carver.take<int>(int64_t{tiling.joining_blocks()} * kPanelBands), tiling.joining_blocks()},
        tokens(carve_tokens(carver, tiling, weights)) {}
};

class LayerCall {
 public:
  LayerCall(const Layer& layer, void* workspace)
      : layer_(layer),
        tiling_(runtime::device(layer.device.device_id), layer.order, load_of(layer),
                std::min(layer.gate_up.panels, layer.down.panels)),
        carver_(workspace),
        ranking_(carve_ranking(carver_, layer.routes)),
        route_rows_(carver_.take<int>(layer.routes.count())),
        scratch_(carver_, tiling_, layer.gate_up),
        inner_(carve_tokens(carver_, tiling_, layer.down)),
        rows_(carver_.take<BFloat16Bits>(int64_t{row_count()} * layer.hidden)),
        gate_up_(tiling_.product(layer.gate_up, scratch_.list)),
        down_(tiling_.product(layer.down, scratch_.list)) {}

  std::size_t bytes() const { return carver_.bytes(); }

  void receive(const Chain& chain, const Arrivals& arrivals) const {
    chain.rank(kPlanRows, PlanParams{ranking_, route_rows_, scratch_.list, scratch_.joins});
    chain.pass(tiling_.token_passes().receive, layer_.routes.tokens,
               ReceiveParams{arrivals, route_rows_, scratch_.tokens}, 0,
               threads_for(layer_.hidden, kChunkSpan));
  }

  void gather(const Chain& chain) const {
    const Routes& routes = layer_.routes;
    const int span = span_for(routes.tokens, layer_.hidden);
    const int parts = ceil_div(layer_.hidden, span);
    const int64_t blocks = int64_t{routes.tokens} * parts;
    GatherParams params = {{ranking_, route_rows_, scratch_.list, scratch_.joins},
                           layer_.x,
                           layer_.hidden,
                           span,
                           parts,
                           layer_.input_scales,
                           scratch_.tokens};
    constexpr int64_t kPlanningBlocksPerSm = 4;  // those of a second wave would pay for the plan again
    const bool one_wave = blocks <= kPlanningBlocksPerSm * chain.sm_count();
    if (ranking_.histograms == nullptr && routes.top_k <= kMostChoicesRoutedInGather && one_wave) {
      params.lookahead = {layer_.gate_up, chain.sm_count(), kPrefetchedSteps};
      chain.pass(tiling_.token_passes().plan_and_gather, blocks + params.lookahead.blocks, params,
                 routes.experts);
    } else {
      chain.rank(kPlanRows, params.plan);
      chain.pass(tiling_.token_passes().gather, blocks, params);
    }
  }

  void multiply(const Chain& chain) const {
    using Kind = ProductOutput::Kind;
    chain.product(tiling_,
                  {.product = gate_up_,
                   .weights = layer_.gate_up,
                   .tokens = scratch_.tokens,
                   .joins = scratch_.joins,
                   .out = {.kind = layer_.inner_scales.data != nullptr ? Kind::kRoundedTokens : Kind::kTokens,
                           .columns = layer_.down.steps * kStepColumns,
                           .alphas = {layer_.gate_alphas, layer_.up_alphas},
                           .activation = layer_.activation,
                           .scales = layer_.inner_scales,
                           .tokens = inner_},
                   .next = {down_, layer_.down, kPrefetchedSteps}});
    chain.product(tiling_, {.product = down_,
                            .weights = layer_.down,
                            .tokens = inner_,
                            .joins = scratch_.joins,
                            .out = {.row_groups = chain.map_rows(tiling_, rows_, row_count(), layer_.hidden),
                                    .kind = Kind::kRows,
                                    .columns = layer_.hidden,
                                    .alphas = {layer_.down_alphas, layer_.down_alphas},
                                    .rows = rows_},
                            .plan_is_ready = true});
  }

  void combine(const Chain& chain, BFloat16Bits* out) const {
    chain.combine({rows_, route_rows_, layer_.route_weights, out, row_count(), layer_.routes.tokens,
                   layer_.routes.top_k, layer_.hidden},
                  /*plan_is_ready=*/true);
  }

 private:
  static Load load_of(const Layer& layer) {
    const Routes& routes = layer.routes;
    return {routes.experts, routes.count(), routes.tokens,
            static_cast<double>(routes.count()) / layer.total_experts};
  }

  int row_count() const { return tiling_.most_groups() * kGroupRows; }

  const Layer& layer_;
  Tiling tiling_;
  Carver carver_;
  Ranking ranking_;
  int* route_rows_;
  ProductScratch scratch_;
  TokenOperand inner_;
  BFloat16Bits* rows_;
  Product gate_up_;
  Product down_;
};

// Callers size the capacity for the worst case, or else for the busiest expert. This lies between the two.
Tiling tiling_of(const PaddedProduct& product) {
  const auto [counts, experts, capacity] = product.padding;
  return {runtime::device(product.device.device_id),
          product.order,
          {experts, experts * capacity, capacity, capacity / 3.0},
          product.weights.panels};
}

ProductOutput output_of(const PaddedProduct& product, const Tiling& tiling, const Chain& chain) {
  ProductOutput out = {.kind = ProductOutput::Kind::kRows,
                       .columns = product.rows,
                       .alphas = {product.alphas, product.alphas},
                       .rows = product.out,
                       .capacity = product.padding.capacity};
  if (const auto& gated = product.gated) {
    out.kind = ProductOutput::Kind::kCodes;
    out.columns = gated->out.columns;
    out.activation = gated->activation;
    out.scales = gated->scales;
    out.codes = gated->out;
  } else {
    const int64_t rows = int64_t{product.padding.experts} * product.padding.capacity;
    out.row_groups = chain.map_rows(tiling, product.out, rows, product.rows);
  }
  return out;
}

}  // namespace

std::size_t workspace_bytes(const Layer& layer) {
  return direct::suits(layer) ? direct::workspace_bytes(layer) : LayerCall(layer, nullptr).bytes();
}

void forward(const Layer& layer, BFloat16Bits* out, Workspace workspace, Stream stream, Extent extent) {
  if (layer.routes.tokens == 0) return;
  if (direct::suits(layer)) {
    direct::forward(layer, out, workspace, stream);
    return;
  }
  const Chain chain(layer.device, stream);
  const LayerCall call(layer, workspace.data);
  if (layer.arrivals) {
    call.receive(chain, *layer.arrivals);
  } else if (extent == Extent::kWholeLayer) {
    call.gather(chain);
  }
  call.multiply(chain);
  if (extent == Extent::kWholeLayer) call.combine(chain, out);
}

std::size_t workspace_bytes(const PaddedProduct& product) {
  Carver carver;
  const ProductScratch scratch(carver, tiling_of(product), product.weights);
  return carver.bytes();
}

void multiply(const PaddedProduct& product, Workspace workspace, Stream stream) {
  const Chain chain(product.device, stream);
  const Tiling tiling = tiling_of(product);
  Carver carver(workspace.data);
  const auto [list, joins, tokens] = ProductScratch(carver, tiling, product.weights);
  const ProductParams params = {.product = tiling.product(product.weights, list),
                                .weights = product.weights,
                                .tokens = tokens,
                                .joins = joins,
                                .out = output_of(product, tiling, chain),
                                .plan_is_ready = true};
  constexpr int kExpandingBlocksPerSm = 8;
  const int blocks =
      std::min(tiling.most_tiles() * product.weights.steps, kExpandingBlocksPerSm * chain.sm_count());
  chain.pass(kListTiles, 1, ListTilesParams{product.padding, list, joins}, product.padding.experts);
  chain.pass(tiling.token_passes().expand, blocks,
             ExpandParams{product.tokens, list, product.weights.steps, tokens});
  chain.product(tiling, params);
}

std::size_t workspace_bytes(const Routes& routes) {
  Carver carver;
  carve_ranking(carver, routes);
  return carver.bytes();
}

void route(DLDevice device, const Routes& routes, const PaddedPlan& plan, Workspace workspace,
           Stream stream) {
  Carver carver(workspace.data);
  Chain(device, stream).rank(kPlanPadded, PaddedPlanParams{carve_ranking(carver, routes), plan});
}

void combine(DLDevice device, const Combination& combination, Stream stream) {
  Chain(device, stream).combine(combination, /*plan_is_ready=*/false);
}

void plan(DLDevice device, const Dispatch& dispatch, const Sort& sort, Workspace workspace, Stream stream) {
  const Chain chain(device, stream);
  Carver carver(workspace.data);
  const int blocks = ceil_div(dispatch.routes.count(), kPassThreads);
  if (blocks > 0) chain.pass(kAddressRoutes, blocks, dispatch);
  chain.rank(kSortRoutes, SortParams{carve_ranking(carver, sort.keys), sort.counts, sort.places});
  if (blocks > 0) chain.pass(kListTickets, blocks, dispatch);
}

void pack(DLDevice device, const Departures& departures, Stream stream) {
  Chain(device, stream)
      .pass(kPackRows, departures.row_count, departures, 0,
            threads_for(departures.format.columns, kOctetColumns));
}

}  // namespace tilesieve::moe::gpu
