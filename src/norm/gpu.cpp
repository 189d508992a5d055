#include "norm/gpu.h"

#include <algorithm>
#include <bit>

#include "norm/gpu_plan.h"
#include "norm/variants.h"
#include "runtime/carver.h"

namespace tilesieve::norm::gpu {
namespace {

using runtime::Device;

// Of PolyNorm's terms. One block adds up this many rows; more take two steps.
constexpr int kSegmentRows = 8 * kSumThreads;

Chip chip_of(const Device& device) {
  return {device.compute_capability, device.sm_count, device.max_shared_bytes};
}

struct Scratch {
  float* terms;
  float* segment_sums;
};

Scratch rms_scratch(runtime::Carver& carver, const Plan& plan) {
  return {carver.take<float>(int64_t{plan.groups} * plan.padded_width())};
}

Scratch poly_scratch(runtime::Carver& carver, int rows) {
  return {carver.take<float>(int64_t{rows} * kPolyTerms),
          carver.take<float>(int64_t{ceil_div(rows, kSegmentRows)} * kPolyTerms)};
}

// Returns how many blocks or clusters took part.
int sweep(const Operator& op, const Params& params, const Plan& plan, const Device& device, Stream stream) {
  if (plan.groups == 0) return 0;
  const runtime::Kernel& kernel = runtime::kernel_for(SweepVariant{op, plan.shape}, device);
  runtime::Launch launch = {.threads = static_cast<unsigned>(plan.threads()),
                            .shared_bytes = static_cast<unsigned>(plan.shared_bytes),
                            .cluster = static_cast<unsigned>(plan.team_blocks),
                            .overlap_previous = true};
  // A cluster must lie within one group of SMs, so fewer fit than the SMs suggest.
  const int groups = op.learns && plan.team_blocks > 1
                         ? std::clamp(kernel.resident_clusters(launch), 1, plan.groups)
                         : plan.groups;
  launch.grid.x = groups * plan.team_blocks;
  kernel.launch(launch, stream,
                SweepParams{.call = params,
                            .team_warps = plan.team_warps,
                            .team_blocks = plan.team_blocks,
                            .block_teams = plan.block_teams,
                            .row_step = groups * plan.block_teams,
                            .segments = plan.segments,
                            .term_stride = plan.padded_width()});
  return groups;
}

void sum(SumParams params, int segments, ElementType type, const Device& device, Stream stream) {
  const int quads = ceil_div(params.columns, 4);
  const auto share = static_cast<unsigned>(ceil_div(quads, device.sm_count));
  params.block_quads = quads == 1 ? 1 : std::clamp(static_cast<int>(std::bit_ceil(share)), 8, 32);
  const runtime::Grid grid = {static_cast<unsigned>(segments * ceil_div(quads, params.block_quads))};
  runtime::kernel_for(SumVariant{type}, device)
      .launch({.grid = grid, .threads = kSumThreads, .overlap_previous = true}, stream, params);
}

void sum_poly_terms(const Problem& problem, Scratch scratch, const Device& device, Stream stream) {
  const Routing& routing = problem.params.routing;
  SumParams params = {
      .terms = scratch.terms, .rows = problem.params.rows, .stride = kPolyTerms, .routing = routing};
  if (routing.kind == Routing::Kind::kShared) {
    if (params.rows > kSegmentRows) {
      const int segments = ceil_div(params.rows, kSegmentRows);
      params.segment_rows = kSegmentRows;
      params.columns = kPolyTerms;
      params.sums = scratch.segment_sums;
      sum(params, segments, ElementType::kFloat32, device, stream);
      params.terms = scratch.segment_sums;
      params.rows = segments;
    }
    params.segment_rows = params.rows;
  }
  params.columns = kPolyWeights;
  params.sums = problem.d_weight;
  params.next_sums = problem.d_bias;
  sum(params, routing.experts, problem.op.parameter, device, stream);
}

}  // namespace

std::size_t workspace_bytes(Pass pass, const Extent& extent) {
  const auto [where, element, rows, width] = extent;
  std::size_t most = 0;
  for (const bool partnered : {false, true}) {
    runtime::Carver carver;
    if (pass == Pass::kPolyBackward) {
      poly_scratch(carver, rows);
    } else {
      const Operator op = {pass, element, element, partnered, false, true};
      rms_scratch(carver, make_plan(op, rows, width, 16, chip_of(runtime::device(where.device_id))));
    }
    most = std::max(most, carver.bytes());
  }
  return most;
}

void run(const Problem& problem, Workspace workspace, Stream stream) {
  const Device& device = runtime::device(problem.device.device_id);
  const Operator& op = problem.op;
  Params params = problem.params;
  const Plan plan = make_plan(op, params.rows, params.width, widest_piece(op, params), chip_of(device));
  if (problem.d_weight == nullptr) {
    sweep(op, params, plan, device, stream);
    return;
  }

  runtime::Carver carver(workspace.data);
  const Scratch scratch = op.learns ? rms_scratch(carver, plan) : poly_scratch(carver, params.rows);
  params.terms = scratch.terms;
  const int groups = sweep(op, params, plan, device, stream);
  if (op.learns) {
    sum({.terms = scratch.terms,
         .rows = groups,
         .stride = plan.padded_width(),
         .segment_rows = groups,
         .columns = params.width,
         .sums = problem.d_weight},
        1, op.parameter, device, stream);
  } else {
    sum_poly_terms(problem, scratch, device, stream);
  }
}

}  // namespace tilesieve::norm::gpu
