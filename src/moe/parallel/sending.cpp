// What a rank does with its own tokens before the exchange.
#include "moe/cpu.h"
#include "moe/gpu.h"
#include "moe/parallel/operators.h"
#include "runtime/carver.h"
#include "runtime/check.h"
#include "runtime/host_tensor.h"

namespace tilesieve::moe::parallel {
namespace {

using padded::checked_size;
using runtime::kInt32;
using runtime::require;

Shares checked_shares(std::int64_t experts, std::int64_t ranks) {
  require(ranks >= 1 && ranks <= kMaxRanks, "the group has ", ranks, " ranks, but must have from 1 to ",
          kMaxRanks);
  require(experts >= 1 && experts <= ranks * kMaxExperts, "there are ", experts,
          " experts, but must be from 1 to ", ranks * kMaxExperts, " for ", ranks, " ranks");
  return {static_cast<int>(experts), static_cast<int>(ranks)};
}

RowFormat checked_format(std::int64_t hidden, bool quantized) {
  padded::check_columns("x", hidden);
  return {static_cast<int>(hidden), quantized};
}

Routes layer_routes(const Tensor& ids, DLDevice device, Shares shares) {
  Routes routes = checked_routes(ids, device, 0, 1);
  routes.experts = shares.experts;  // more than one process may own
  require(routes.count() <= kMaxRoutes / 2, "topk_ids has shape ", runtime::shape(ids),
          ", but over a group may hold at most ", kMaxRoutes / 2, " routes");
  return routes;
}

// All but the scales and the results.
Dispatch carved_dispatch(runtime::Carver& carver, const Tensor& ids, DLDevice device, Shares shares) {
  const Routes routes = layer_routes(ids, device, shares);
  return {.routes = routes,
          .ranks = shares.ranks,
          .addresses = carver.take<Dispatch::Address>(routes.count()),
          .buckets = carver.take<Tally>(routes.count()),
          .places = carver.take<Tally>(routes.count())};
}

// The sort takes each bucket for an expert, and each number of a Tally for a route.
Sort sort_of(const Dispatch& dispatch) {
  return {.keys = {.ids = dispatch.buckets,
                   .token_stride = 1,
                   .tokens = 2 * dispatch.routes.count(),
                   .top_k = 1,
                   .experts = 2 * dispatch.ranks},
          .counts = reinterpret_cast<int*>(dispatch.tallies),
          .places = reinterpret_cast<int*>(dispatch.places)};
}

Workspace carved_sort_scratch(runtime::Carver& carver, const Dispatch& dispatch, DLDevice device) {
  const std::size_t bytes = on_cpu(device) ? 0 : gpu::workspace_bytes(sort_of(dispatch).keys);
  return {carver.take<std::byte>(static_cast<std::int64_t>(bytes)), bytes};
}

}  // namespace

int first_expert(std::int64_t experts, std::int64_t ranks, std::int64_t rank) {
  const Shares shares = checked_shares(experts, ranks);
  require(rank >= 0 && rank <= ranks, "rank is ", rank, ", but must be from 0 to ", ranks);
  return shares.first(static_cast<int>(rank));
}

int row_bytes(std::int64_t hidden, bool quantized) { return checked_format(hidden, quantized).bytes(); }

void check(const Call& call, const Tensor& x, const Tensor& ids, const Tensor& weights, std::int64_t hidden,
           std::int64_t experts, std::int64_t ranks) {
  checked_tokens("x", x, call.device, hidden);
  const Routes routes = layer_routes(ids, call.device, checked_shares(experts, ranks));
  check_a_row_for_each_token(ids, x);
  checked_route_weights(weights, call.device, routes.tokens, routes.top_k);
  if (runtime::debug_can_read(call.device, call.stream)) check_ids(routes, routes.experts, ids, call.stream);
}

std::size_t plan_workspace(const Call& call, const Tensor& ids, std::int64_t experts, std::int64_t ranks) {
  runtime::Carver carver;
  const Dispatch dispatch = carved_dispatch(carver, ids, call.device, checked_shares(experts, ranks));
  carved_sort_scratch(carver, dispatch, call.device);
  return carver.bytes();
}

void plan(const Call& call, const Tensor& ids, std::int64_t experts, const MaybeTensor& scales,
          const Tensor& tallies, const Tensor& route_tickets, const Tensor& tickets, const Tensor& sources,
          const Tensor& workspace) {
  const Shares shares = checked_shares(experts, checked_size("tallies", tallies, 2, 0));
  runtime::Carver carver(call.workspace(workspace, plan_workspace(call, ids, experts, shares.ranks)).data);
  Dispatch dispatch = carved_dispatch(carver, ids, call.device, shares);
  const Workspace sort_scratch = carved_sort_scratch(carver, dispatch, call.device);

  const Routes& routes = dispatch.routes;
  if (scales) dispatch.scales = call.array<float>("scales", *scales, kFloat32, {experts});
  dispatch.tallies = call.array<Tally>("tallies", tallies, kInt32, {shares.ranks, 2});
  dispatch.route_tickets =
      call.array<int>("route_tickets", route_tickets, kInt32, {routes.tokens, routes.top_k});
  dispatch.tickets = call.array<Ticket>("tickets", tickets, kInt32, {routes.count(), 2});
  dispatch.sources = call.array<RowSource>("sources", sources, kInt32, {routes.count(), 2});
  if (on_cpu(call.device)) {
    cpu::plan(dispatch);
  } else {
    gpu::plan(call.device, dispatch, sort_of(dispatch), sort_scratch, call.stream);
  }
}

void pack(const Call& call, const Tensor& x, const Tensor& sources, bool quantized, const Tensor& rows) {
  const RowFormat format = checked_format(checked_size("x", x, 2, 1), quantized);
  const int count = checked_size("sources", sources, 2, 0);
  const Departures departures = {
      .x = checked_tokens("x", x, call.device, format.columns),
      .tokens = checked_size("x", x, 2, 0),
      .sources = call.array<RowSource>("sources", sources, kInt32, {count, 2}),
      .rows = call.array<unsigned char>("rows", rows, kUint8, {count, format.bytes()}),
      .row_count = count,
      .format = format};
  if (count == 0) return;
  require(departures.tokens > 0, "there are ", count, " rows to pack, but x has no tokens");
  if (on_cpu(call.device)) {
    cpu::pack(departures);
  } else {
    gpu::pack(call.device, departures, call.stream);
  }
}

}  // namespace tilesieve::moe::parallel
