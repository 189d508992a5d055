// Which calls the Hopper kernels take.
#include "attention/hopper.h"

#include <algorithm>

#include "attention/hopper_call.h"
#include "runtime/settings.h"

namespace tilesieve::attention::hopper {
namespace {

// With fewer keys for each query, the warp-level kernels were measured to be quicker. They gain most in the
// backward pass, where they have no sums of dQ to move.
int fewest_keys(const Problem& problem, bool forward) {
  const int size = head_shape(problem).size();
  if (size <= 32) return 257;
  if (problem.neighborhood.rank() == 1) return forward ? 64 : 160;
  if (size <= 64) return forward ? 96 : 160;
  return forward ? 25 : 100;
}

bool serves_grid(const Problem& problem, bool forward) {
  constexpr int kMostTokens = 1 << 23;  // each may start a tile, whose slots need numbers
  const Neighborhood& grid = problem.neighborhood;
  // A tensor map has one extent for all dilation groups.
  const bool even_groups =
      std::ranges::all_of(grid.axes, [](const WindowAxis& axis) { return axis.length % axis.dilation == 0; });
  return even_groups && problem.bias == nullptr && std::max(grid.tokens(), grid.extra_keys) <= kMostTokens &&
         grid.window_keys() + grid.extra_keys >= fewest_keys(problem, forward);
}

// Pairs of e4m3 numbers travel as one 16-bit element, and no copy is made of them.
bool serves_fp8(const Problem& problem) {
  const auto in_place = [&](const Operand& operand, int tokens, int heads, int size) {
    return size % 16 == 0 && size <= 128 &&
           (tokens == 0 || rows_in_place(operand, {problem.batch, tokens, heads, size}, 1));
  };
  const auto keys_in_place = [&](const Operand& k, const Operand& v, int tokens) {
    return in_place(k, tokens, problem.kv_heads, problem.head_size) &&
           in_place(v, tokens, problem.kv_heads, problem.value_size);
  };
  return problem.maxima_block == 0 &&
         in_place(problem.q, problem.query_length, problem.heads, problem.head_size) &&
         keys_in_place(problem.k, problem.v, problem.key_length) &&
         keys_in_place(problem.extra_k, problem.extra_v, problem.neighborhood.extra_keys);
}

bool serves_pass(const Problem& problem, bool forward) {
  return runtime::device(problem.device.device_id).compute_capability == 90 &&
         !runtime::warp_level_forced() && runtime::element_bytes(problem.element) == 2 &&
         attention::head_shape(problem.head_size, problem.value_size) &&
         (problem.mask_kind != MaskKind::kNeighborhood || serves_grid(problem, forward));
}

}  // namespace

bool serves(const Problem& problem) {
  return serves_pass(problem, true) && (!problem.fp8 || serves_fp8(problem));
}

bool serves(const Problem& problem, const Gradients& /*gradients*/) { return serves_pass(problem, false); }

}  // namespace tilesieve::attention::hopper
