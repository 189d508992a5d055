// The operators that are one pass over rows of activations.
#include "moe/padded/operators.h"
#include "moe/padded/passes.h"
#include "runtime/check.h"
#include "runtime/host_tensor.h"

namespace tilesieve::moe::padded {
namespace {

using runtime::element_count;
using runtime::kInt32;
using runtime::kInt64;
using runtime::require;
using runtime::shape;

constexpr Indices kInPlace = {.limit = kIntMax};

Transfer all_rows(int rows, const PaddedCodes& out) {
  return {.moves = rows, .targets = {.limit = rows}, .sources = kInPlace, .routes = kInPlace, .out = out};
}

Transfer live_rows(const Call& call, const Tensor& counts, const PaddedCodes& out, const Tensor& b_act) {
  const Padding padding = call.padding(counts, b_act);
  Transfer transfer = all_rows(padding.experts * padding.capacity, out);
  transfer.padding = padding;
  return transfer;
}

// One of the plan's lists, whose entries for the other rows may hold anything.
Indices planned(const Call& call, std::string_view name, const Tensor& list, int limit,
                const Transfer& transfer, const Tensor& counts) {
  call.flat<int>(name, list, kInt32, transfer.moves);
  if (runtime::debug_can_read(call.device, call.stream)) {
    const runtime::HostTensor host(counts, call.stream);
    const int* live = runtime::data<int>(host.tensor());
    const int capacity = transfer.out.capacity;
    call.check_values(name, list, 0, limit - 1, [&](int at) { return at % capacity < live[at / capacity]; });
  }
  return indices(list, limit);
}

int checked_length(std::string_view name, const Tensor& list) {
  require(element_count(list) <= kMaxRoutes, name, " has shape ", shape(list), ", but may hold at most ",
          kMaxRoutes, " routes");
  return static_cast<int>(element_count(list));
}

struct Tokens {
  const BFloat16Bits* values;
  int count;
  int columns;
};

Tokens checked_rows(const Call& call, std::string_view name, const Tensor& x) {
  const int count = checked_size(name, x, 2, 0);
  const int columns = checked_size(name, x, 2, 1);
  return {call.array<BFloat16Bits>(name, x, kBFloat16, {count, columns}), count, columns};
}

}  // namespace

void quantize(const Call& call, const Tensor& x, const Tensor& gscale, const Tensor& counts,
              const Tensor& b_act, const Tensor& sfb) {
  const PaddedCodes out = call.codes("x", checked_size("x", x, 3, 2), b_act, sfb);
  const Transfer transfer = live_rows(call, counts, out, b_act);
  const int experts = transfer.padding.experts;
  const auto* values = call.array<BFloat16Bits>("x", x, kBFloat16, {experts, out.capacity, out.columns});
  run(QuantizePass{transfer, values, nullptr, call.global_scales(gscale, experts)}, call);
}

void activate(const Call& call, const Tensor& x2, const Tensor& gscale, const Tensor& counts,
              bool interleaved, const GatedActivation& activation, const Tensor& b_act, const Tensor& sfb) {
  const std::int64_t columns = checked_size("x2", x2, 3, 2) / 2;
  const PaddedCodes out = call.codes("x2", columns, b_act, sfb);
  const Transfer transfer = live_rows(call, counts, out, b_act);
  const int experts = transfer.padding.experts;
  const auto* values = call.array<BFloat16Bits>("x2", x2, kBFloat16, {experts, out.capacity, 2 * columns});
  run(ActivatePass{transfer, values, interleaved, checked_activation(activation),
                   call.global_scales(gscale, experts)},
      call);
}

void quantize_rows(const Call& call, const Tensor& x, const Tensor& gscale, const Tensor& q,
                   const Tensor& q_sf) {
  const auto [values, tokens, columns] = checked_rows(call, "x", x);
  check_columns("x", columns);
  const auto* scale =
      call.flat<float>("gscale", gscale, kFloat32, std::max<std::int64_t>(element_count(gscale), 1));
  Transfer transfer = all_rows(
      tokens, {.codes = call.array<unsigned char>("q", q, kUint8, {tokens, columns / 2}),
               .scales = call.array<unsigned char>("q_sf", q_sf, kUint8, {tokens, columns / kBlockColumns}),
               .capacity = tokens,
               .columns = columns});
  transfer.row_major_scales = true;
  run(QuantizePass{transfer, values, nullptr, {scale, 0}}, call);
}

void scatter_listed(const Call& call, const Tensor& a1, const Tensor& flat_tok, const Tensor& dest_global,
                    const MaybeTensor& topk_weights, const Tensor& gscale, const Tensor& b_act,
                    const Tensor& sfb) {
  const auto [values, tokens, columns] = checked_rows(call, "a1", a1);
  const PaddedCodes out = call.codes("a1", columns, b_act, sfb);
  const int experts = checked_size("b_act", b_act, 3, 0);
  const int rows = experts * out.capacity;
  const int routes = checked_length("flat_tok", flat_tok);
  call.flat<std::int64_t>("flat_tok", flat_tok, kInt64, routes);
  call.flat<std::int64_t>("dest_global", dest_global, kInt64, routes);
  call.check_values("dest_global", dest_global, 0, rows);
  if (runtime::debug_can_read(call.device, call.stream)) {
    const runtime::HostTensor host(dest_global, call.stream);
    const Indices targets = indices(host.tensor(), rows);
    call.check_values("flat_tok", flat_tok, 0, tokens - 1, [&](int at) { return targets[at] != kNoRow; });
  }

  const Transfer transfer = {.moves = routes,
                             .targets = indices(dest_global, rows),
                             .sources = indices(flat_tok, tokens),
                             .routes = kInPlace,
                             .out = out};
  const float* weights =
      topk_weights ? call.flat<float>("topk_weights", *topk_weights, kFloat32, routes) : nullptr;
  run(QuantizePass{transfer, values, weights, call.global_scales(gscale, experts)}, call);
}

void scatter_planned(const Call& call, const Tensor& a1, const Tensor& src_tok, const Tensor& src_route,
                     const MaybeTensor& topk_weights, const Tensor& gscale, const Tensor& counts,
                     const Tensor& b_act, const Tensor& sfb) {
  const auto [values, tokens, columns] = checked_rows(call, "a1", a1);
  QuantizePass pass = {live_rows(call, counts, call.codes("a1", columns, b_act, sfb), b_act), values};
  pass.global_scales = call.global_scales(gscale, pass.padding.experts);
  pass.sources = planned(call, "src_tok", src_tok, tokens, pass, counts);
  if (topk_weights) {
    const int routes = checked_length("topk_weights", *topk_weights);
    pass.weights = call.flat<float>("topk_weights", *topk_weights, kFloat32, routes);
    pass.routes = planned(call, "src_route", src_route, routes, pass, counts);
  }
  run(pass, call);
}

void scatter_codes(const Call& call, const Tensor& q, const Tensor& q_sf, const Tensor& src_tok,
                   const Tensor& counts, const Tensor& b_act, const Tensor& sfb) {
  const int tokens = checked_size("q", q, 2, 0);
  const PaddedCodes out = call.codes("q", std::int64_t{2} * checked_size("q", q, 2, 1), b_act, sfb);
  CopyPass pass = {
      live_rows(call, counts, out, b_act),
      call.array<unsigned char>("q", q, kUint8, {tokens, out.columns / 2}),
      call.array<unsigned char>("q_sf", q_sf, scale_type(q_sf), {tokens, out.columns / kBlockColumns})};
  pass.sources = planned(call, "src_tok", src_tok, tokens, pass, counts);
  run(pass, call);
}

}  // namespace tilesieve::moe::padded
