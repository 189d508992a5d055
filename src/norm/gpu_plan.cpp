#include "norm/gpu_plan.h"

#include <algorithm>
#include <array>
#include <bit>

#include "runtime/tensor.h"

namespace tilesieve::norm {
namespace {

constexpr int kLanes = 32;
constexpr int kSmRegisters = 64 << 10;
constexpr int kMostTeams = 1 << 22;  // so that counting a few rounds past the last row cannot overflow

// Of a team within a warp, from narrow to wide.
constexpr std::array<std::array<int, 2>, 8> kLanesAndElements = {
    {{4, 8}, {8, 8}, {8, 16}, {16, 16}, {32, 16}, {32, 24}, {32, 32}, {32, 40}}};

// What one operator may use of one GPU.
class Limits {
 public:
  Limits(const Operator& op, const Chip& chip) : op_(op), chip_(chip) {}

  int shared_bytes() const { return chip_.shared_bytes - kMostStaticBytes; }
  int team_blocks() const { return chip_.compute_capability >= 90 ? kMostClusterBlocks : 1; }

  // Of one stage.
  int thread_bytes(int elements) const {
    const bool backward = op_.pass == Pass::kRmsBackward || op_.pass == Pass::kPolyBackward;
    return elements * runtime::element_bytes(op_.element) *
           (1 + (op_.partnered ? 1 : 0) + (backward ? 1 : 0));
  }

  // A thread that sums d_weight keeps a sum and a weight for each of its elements.
  int most_registers(int elements) const { return op_.learns && elements > 24 ? 255 : 128; }

  int block_warps(int elements, int stages = 1) const {
    return std::min(shared_bytes() / (stages * thread_bytes(elements)),
                    kSmRegisters / most_registers(elements)) /
           kLanes;
  }

 private:
  const Operator& op_;
  const Chip& chip_;
};

// The smallest team that holds a row, or else one that streams it.
Plan plan_team(const Operator& op, int width, const Limits& limits) {
  for (const auto [lanes, elements] : kLanesAndElements) {
    if (width <= lanes * elements) return {.shape = {Reach::kLanes, lanes, elements}};
  }
  const int fewest = op.learns ? 64 : 32;
  for (const int elements : {fewest, 2 * fewest}) {
    const int warps = ceil_div(width, kLanes * elements);
    const int blocks = ceil_div(warps, limits.block_warps(elements));
    if (blocks > limits.team_blocks()) continue;
    Plan plan = {.shape = {blocks > 1 ? Reach::kCluster : Reach::kWarps, kLanes, elements},
                 .team_warps = ceil_div(warps, blocks),
                 .team_blocks = blocks};
    // The same warps, with less padding.
    if (const int fewer = elements / 4 * 3; blocks == 1 && width <= warps * kLanes * fewer)
      plan.shape.elements = fewer;
    return plan;
  }
  Plan plan = {.shape = {Reach::kStreamed, kLanes, 32}, .team_warps = limits.block_warps(32)};
  plan.segments = ceil_div(width, plan.padded_width());
  return plan;
}

}  // namespace

int widest_piece(const Operator& op, const Params& params) {
  const int element_bytes = runtime::element_bytes(op.element);
  uint64_t bits = 16U | static_cast<uint64_t>(params.width * element_bytes);
  for (const RowTensor* tensor :
       {&params.x, &params.partner, &params.d_out, &params.result, &params.partner_result}) {
    bits |= reinterpret_cast<uint64_t>(tensor->data) | static_cast<uint64_t>(tensor->outer_stride);
    for (const int64_t stride : tensor->inner_strides) bits |= static_cast<uint64_t>(stride);
  }
  // A piece of wider weights has more bytes, up to 16 in one access.
  const auto weight_excess = reinterpret_cast<uint64_t>(params.weight) % 16;
  if (op.pass <= Pass::kRmsBackward)
    bits |= weight_excess * element_bytes / runtime::element_bytes(op.parameter);
  return 1 << std::countr_zero(bits);
}

Plan make_plan(const Operator& op, int rows, int width, int piece_bytes, const Chip& chip) {
  const Limits limits(op, chip);
  Plan plan = plan_team(op, width, limits);
  TeamShape& shape = plan.shape;
  const int thread_bytes = limits.thread_bytes(shape.elements);

  // Each block that sums d_weight leaves a row of terms, so those blocks are few, stay to the end and fetch
  // ahead. The others take one round each, which lets the GPU balance them.
  const bool persistent = op.learns;
  const bool fetches_ahead = persistent && shape.reach != Reach::kStreamed &&
                             plan.team_warps <= limits.block_warps(shape.elements, 2);
  shape.piece_bytes = piece_bytes;
  shape.stages = fetches_ahead ? 2 : 1;
  shape.registers = persistent || piece_bytes < 16 ? limits.most_registers(shape.elements) : 64;

  if (shape.reach <= Reach::kWarps) {
    const int most_warps = persistent ? limits.block_warps(shape.elements, shape.stages) : 4;
    const int warp_teams = kLanes / shape.lanes;
    const int enough = ceil_div(rows, chip.sm_count * warp_teams);  // for each SM to have a block
    plan.block_teams = std::max(std::min(most_warps / plan.team_warps, enough), 1) * warp_teams;
  }
  plan.shared_bytes = plan.threads() * thread_bytes * shape.stages;
  const int most_groups =
      persistent ? std::max(chip.sm_count / plan.team_blocks, 1) : kMostTeams / plan.block_teams;
  plan.groups = std::min(ceil_div(rows, plan.block_teams), most_groups);
  return plan;
}

}  // namespace tilesieve::norm
