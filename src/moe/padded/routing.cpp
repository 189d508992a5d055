// The operators that send routes to rows, and bring the rows back to their tokens.
#include <algorithm>

#include "moe/cpu.h"
#include "moe/gpu.h"
#include "moe/padded/operators.h"
#include "runtime/check.h"

namespace tilesieve::moe::padded {
namespace {

using runtime::kInt32;
using runtime::require;
using runtime::shape;

void route_on_cpu(const Routes& routes, const PaddedPlan& plan) {
  std::fill_n(plan.counts, routes.experts, 0);
  for (int route = 0; route < routes.count(); ++route) {
    const int token = route / routes.top_k;
    const int expert = routes.expert(token, route % routes.top_k);
    const bool kept = expert >= 0 && plan.counts[expert] < plan.capacity;
    const int row = plan.route_rows[route] = kept ? expert * plan.capacity + plan.counts[expert]++ : kNoRow;
    if (!kept) continue;
    plan.row_tokens[row] = token;
    plan.row_routes[row] = route;
  }
}

}  // namespace

std::size_t plan(const Call& call, const Tensor& topk_ids, std::int64_t first_expert, std::int64_t cap,
                 const Tensor& counts, const Tensor& route_dest, const Tensor& src_tok,
                 const Tensor& src_route, const MaybeTensor& workspace) {
  const Routes routes = checked_routes(topk_ids, call.device, first_expert, runtime::element_count(counts));
  check_capacity(routes.experts, cap);
  require(cap > 0 || routes.tokens == 0, "cap is 0, but must be at least 1 unless there are no tokens");
  const PaddedPlan plan = {
      .counts = call.array<int>("expert_num_tokens", counts, kInt32, {routes.experts}),
      .route_rows = call.array<int>("route_dest", route_dest, kInt32, {routes.tokens, routes.top_k}),
      .row_tokens = call.array<int>("src_tok", src_tok, kInt32, {routes.experts * cap}),
      .row_routes = call.array<int>("src_route", src_route, kInt32, {routes.experts * cap}),
      .capacity = static_cast<int>(cap)};

  const std::size_t bytes = on_cpu(call.device) ? 0 : gpu::workspace_bytes(routes);
  if (!workspace) return bytes;
  if (on_cpu(call.device)) {
    route_on_cpu(routes, plan);
  } else {
    gpu::route(call.device, routes, plan, call.workspace(*workspace, bytes), call.stream);
  }
  return bytes;
}

void combine(const Call& call, const Tensor& out, const Tensor& fused, const Tensor& route_dest,
             const MaybeTensor& topk_weights) {
  const int tokens = checked_size("out", out, 2, 0);
  const int columns = checked_size("out", out, 2, 1);
  const int top_k = checked_size("route_dest", route_dest, 2, 1);
  require(columns > 0 && columns <= kMaxWidth && columns % kOctetColumns == 0, "out has shape ", shape(out),
          ", but must have a positive multiple of ", kOctetColumns, " columns, at most ", kMaxWidth);
  require((fused.ndim == 2 || fused.ndim == 3) && fused.shape[fused.ndim - 1] == columns, "fused has shape ",
          shape(fused), ", but must be [E, cap, ", columns, "] or [E * cap, ", columns, "]");
  const std::int64_t rows = runtime::element_count(fused) / columns;
  const std::int64_t routes = std::int64_t{tokens} * top_k;
  require(std::max(rows, routes) <= kMaxRoutes, "there are ", rows, " rows in fused and ", routes,
          " routes, but neither may exceed ", kMaxRoutes);

  const Combination combination = {
      .rows = call.flat<BFloat16Bits>("fused", fused, kBFloat16, rows * columns),
      .route_rows = call.array<int>("route_dest", route_dest, kInt32, {tokens, top_k}),
      .weights =
          topk_weights ? checked_route_weights(*topk_weights, call.device, tokens, top_k) : RouteWeights{},
      .out = call.array<BFloat16Bits>("out", out, kBFloat16, {tokens, columns}),
      .row_count = static_cast<int>(rows),
      .tokens = tokens,
      .top_k = top_k,
      .columns = columns};
  call.check_values("route_dest", route_dest, kNoRow, rows - 1);
  if (tokens == 0) return;
  if (on_cpu(call.device)) {
    cpu::combine(combination);
  } else {
    gpu::combine(call.device, combination, call.stream);
  }
}

}  // namespace tilesieve::moe::padded
