#include "attention/decode/plan.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "runtime/tensor.h"

namespace tilesieve::attention::decode {
namespace {

constexpr int kLargestCrew = 16;  // larger ones would leave blocks over
constexpr int kLeastShareOfWarp = 2;

// The largest in which all rows of q, k and v can be moved.
int piece_bytes(const Problem& problem) {
  const std::int64_t element_bytes = runtime::element_bytes(problem.element);
  std::uint64_t offsets = 16 | (problem.head_size | problem.value_size) * element_bytes;
  for (const Operand& operand : {problem.q, problem.k, problem.v}) {
    offsets |= reinterpret_cast<std::uintptr_t>(operand.data);
    offsets |= (operand.batch_stride | operand.token_stride | operand.head_stride) * element_bytes;
    if (operand.channel_stride != 1) offsets |= element_bytes;
  }
  const int largest = 1 << std::countr_zero(offsets);
  return largest >= 8 ? largest : static_cast<int>(element_bytes);
}

// How many consecutive strands are sure to meet the same keys.
int strands_alike(const Work& work) {
  const MaskParams& mask = work.mask;
  if (mask.query_length > TileMask::kQueryTile) return 1;
  int heads = mask.heads_per_plane;
  if (mask.blocks.data != nullptr) heads = std::gcd<int, int>(heads, mask.blocks.heads_per_plane);
  return heads / work.packing.heads * work.packing.strands;
}

Crews crews_for(const Work& work, int batch, const BlockShape& shape, int blocks) {
  int size = std::min(kLargestCrew, blocks);
  while (strands_alike(work) % size != 0) --size;
  const int bundles = batch * work.packing.packs * work.packing.strands / size;

  const int least_share = kLeastShareOfWarp * shape.row_warps;
  const std::int64_t most_cost =
      std::int64_t{bundles} * cost_of(ceil_div(work.cache.capacity, shape.step_keys));
  const auto count = std::min<std::int64_t>(blocks / size, ceil_div<std::int64_t>(most_cost, least_share));
  return {.count = static_cast<int>(count), .size = size, .bundles = bundles, .least_share = least_share};
}

}  // namespace

std::optional<Plan> make_plan(const Call& call, const runtime::Device& device) {
  const Problem& problem = call.problem;
  const std::optional<BlockShape> shape = shape_for({.element = problem.element,
                                                     .head_size = problem.head_size,
                                                     .value_size = problem.value_size,
                                                     .pack_rows = call.pack_heads() * problem.query_length,
                                                     .shared_kv = call.shares_kv(),
                                                     .piece_bytes = piece_bytes(problem)},
                                                    device.max_shared_bytes);
  if (!shape) return std::nullopt;
  const Work work = call.work(shape->rows());
  const int blocks = device.sm_count * resident_blocks(*shape, device.max_shared_bytes);
  return Plan{*shape, work, crews_for(work, problem.batch, *shape, blocks)};
}

}  // namespace tilesieve::attention::decode
