#include "norm/gpu_plan.h"

#include <algorithm>
#include <array>
#include <bit>

#include "runtime/tensor.h"

namespace tilesieve::norm {
namespace {

constexpr int kLanes = 32;
constexpr int kMostBlockThreads = kMostBlockWarps * kLanes;
constexpr int kMostStages = 3;
constexpr int kMostTeams = 1 << 22;  // so that counting kMostStages rounds past the last row cannot overflow

// Of a team within a warp, from narrow to wide.
constexpr std::array<std::array<int, 2>, 7> kLanesAndElements = {
    {{4, 8}, {8, 8}, {8, 16}, {16, 16}, {32, 16}, {32, 32}, {32, 40}}};

int staged_bytes_per_column(const Operator& op) {
  const bool backward = op.pass == Pass::kRmsBackward || op.pass == Pass::kPolyBackward;
  return runtime::element_bytes(op.element) * (1 + (op.partnered ? 1 : 0) + (backward ? 1 : 0));
}

// The smallest team that holds a row, or else one that streams it.
Plan plan_team(const Operator& op, int width, const Chip& chip) {
  for (const auto [lanes, elements] : kLanesAndElements) {
    if (width <= lanes * elements) return {.shape = {Reach::kLanes, lanes, elements}};
  }
  const auto warps_that_fit = [&](int elements) {
    const int warp_bytes = kLanes * elements * staged_bytes_per_column(op);
    return std::min((chip.shared_bytes - kMostStaticBytes) / warp_bytes, kMostBlockWarps);
  };
  for (const int elements : {32, 64}) {
    const int warps = ceil_div(width, kLanes * elements);
    const int blocks = ceil_div(warps, warps_that_fit(elements));
    if (blocks > (chip.compute_capability >= 90 ? kMostClusterBlocks : 1)) continue;
    return {.shape = {blocks > 1 ? Reach::kCluster : Reach::kWarps, kLanes, elements},
            .team_warps = ceil_div(warps, blocks),
            .team_blocks = blocks};
  }
  Plan plan = {.shape = {Reach::kStreamed, kLanes, 32}, .team_warps = warps_that_fit(32)};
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
  Plan plan = plan_team(op, width, chip);
  TeamShape& shape = plan.shape;
  shape.piece_bytes = piece_bytes;
  const int team_threads = plan.team_warps * shape.lanes;
  const int thread_bytes = shape.elements * staged_bytes_per_column(op);
  const int room = chip.shared_bytes - kMostStaticBytes;

  // Each block that sums d_weight leaves a row of terms, so those blocks are few and stay to the end. The
  // others take one round each, which lets the GPU balance them.
  const bool persistent = op.learns;
  const int block_threads = persistent ? std::min(kMostBlockThreads, room / (2 * thread_bytes)) : 128;
  const bool holds_rows = shape.reach != Reach::kStreamed;
  shape.registers = persistent || piece_bytes < 16 ? 128 : 64;
  shape.stages = 1;
  if (shape.reach <= Reach::kWarps) {
    const int warp_teams = kLanes / shape.lanes;
    const int most_teams = std::max(block_threads / (plan.team_warps * kLanes), 1) * warp_teams;
    if (persistent)
      shape.stages = std::clamp(room / (most_teams * team_threads * thread_bytes), 1, kMostStages);
    plan.block_teams =
        std::clamp(ceil_div(rows, chip.sm_count * warp_teams) * warp_teams, warp_teams, most_teams);
  } else if (persistent && holds_rows) {
    shape.stages = std::min(room / (team_threads * thread_bytes), kMostStages);
  }
  plan.shared_bytes = plan.threads() * thread_bytes * shape.stages;
  const int most_groups =
      persistent ? std::max(chip.sm_count / plan.team_blocks, 1) : kMostTeams / plan.block_teams;
  plan.groups = std::min(ceil_div(rows, plan.block_teams), most_groups);
  return plan;
}

}  // namespace tilesieve::norm
