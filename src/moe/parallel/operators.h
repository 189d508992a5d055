// The steps of a layer whose experts are shared among ranks, between which the caller moves the bytes. Only
// live routes take part: see kernels/moe/dispatch.h. padded::combine adds up the results that come back.
#pragma once

#include "moe/padded/call.h"

namespace tilesieve::moe::parallel {

using padded::Call;
using padded::MaybeTensor;

inline constexpr int kMaxRanks = kMaxExperts / 2;  // the sort of routes has two buckets for each

// The first expert of `rank`. One past the last rank, it is their number.
int first_expert(std::int64_t experts, std::int64_t ranks, std::int64_t rank);

int row_bytes(std::int64_t hidden, bool quantized);

// Refuses the tokens that experts_forward would, and any that a later step would.
void check(const Call& call, const Tensor& x, const Tensor& ids, const Tensor& weights, std::int64_t hidden,
           std::int64_t experts, std::int64_t ranks);

std::size_t plan_workspace(const Call& call, const Tensor& ids, std::int64_t experts, std::int64_t ranks);

// `scales` are the input scales of all `experts`, if tokens are quantised. The results are int32:
//   tallies           [ranks, 2]: the tickets and rows for each
//   route_tickets     [tokens, top_k]
//   tickets, sources  [tokens * top_k, 2], of which as many as the tallies add up to are written
void plan(const Call& call, const Tensor& ids, std::int64_t experts, const MaybeTensor& scales,
          const Tensor& tallies, const Tensor& route_tickets, const Tensor& tickets, const Tensor& sources,
          const Tensor& workspace);

// `rows` is uint8 [sources, row_bytes].
void pack(const Call& call, const Tensor& x, const Tensor& sources, bool quantized, const Tensor& rows);

// What all ranks sent, in their order.
struct Received {
  Tensor tallies;
  Tensor tickets;
  Tensor rows;
};

std::size_t serve_workspace(const Experts& experts, const Received& received);

// `out` is bfloat16 [tickets, hidden]: each expert's result, not yet weighted.
void serve(const Experts& experts, const Received& received, const Tensor& out, Workspace workspace,
           Stream stream);

}  // namespace tilesieve::moe::parallel
