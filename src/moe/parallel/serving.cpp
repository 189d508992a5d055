// Runs a rank's experts on what it received: as a layer in which each ticket is a token with one route.
#include "moe/moe.h"
#include "moe/parallel/operators.h"
#include "runtime/check.h"

namespace tilesieve::moe::parallel {
namespace {

using padded::checked_size;
using runtime::kInt32;

Layer served_layer(const Experts& experts, const Received& received) {
  Layer layer = checked_experts(experts);
  const Call call = {layer.device, nullptr};
  const int ranks = checked_size("tallies", received.tallies, 2, 0);
  const int tickets = checked_size("tickets", received.tickets, 2, 0);
  const int rows = checked_size("rows", received.rows, 2, 0);
  runtime::require(rows > 0 || tickets == 0, "there are ", tickets, " tickets, but no rows");
  const RowFormat format = {layer.hidden, experts.quantized.has_value()};
  layer.arrivals = {.tickets = call.array<Ticket>("tickets", received.tickets, kInt32, {tickets, 2}),
                    .tallies = call.array<Tally>("tallies", received.tallies, kInt32, {ranks, 2}),
                    .ranks = ranks,
                    .rows = call.array<unsigned char>("rows", received.rows, kUint8, {rows, format.bytes()}),
                    .row_count = rows,
                    .format = format};

  layer.routes.ids = layer.arrivals->tickets;
  layer.routes.token_stride = sizeof(Ticket) / sizeof(Ticket::expert);
  layer.routes.tokens = tickets;
  layer.routes.top_k = 1;
  layer.total_experts = layer.routes.experts;  // every route is for one of these, which decides the tiles
  return layer;
}

}  // namespace

std::size_t serve_workspace(const Experts& experts, const Received& received) {
  return workspace_bytes(served_layer(experts, received));
}

void serve(const Experts& experts, const Received& received, const Tensor& out, Workspace workspace,
           Stream stream) {
  forward(served_layer(experts, received), out, workspace, stream);
}

}  // namespace tilesieve::moe::parallel
