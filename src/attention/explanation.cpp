#include "attention/explanation.h"

#include "attention/box_plan.h"
#include "attention/cpu.h"
#include "attention/decode/gpu.h"
#include "attention/dispatch.h"
#include "attention/hopper.h"
#include "attention/hopper_plan.h"
#include "attention/warp.h"
#include "attention/widening.h"
#include "runtime/check.h"
#include "runtime/rehearsal.h"

namespace tilesieve::attention {
namespace {

constexpr int kMostCells = 1024;

class Explainer {
 public:
  Explainer(const Problem& problem, int cells) : problem_(problem), cells_(cells) {}

  // The CPU's backward pass meets the same tiles whether it takes one sweep or two.
  ExplainedKernel on_cpu(bool backward) const {
    const TileShape tile = on_grid() ? cpu::kGridTile : cpu::kSequenceTile;
    const Placement keys = backward ? Placement::kFixed : Placement::kFloating;
    return tiled(
        {.backend = "cpu", .backward = backward, .own = Side::kQueries, .tile = tile},
        on_grid() ? plan_boxes(problem_.neighborhood, tile.queries, tile.keys, keys) : NeighborhoodParams{});
  }

  ExplainedKernel on_hopper(Job job, hopper::Capacity capacity) const {
    const hopper::Plan plan = hopper::make_plan(problem_, job, capacity);
    const MainVariant& variant = plan.variant;
    ExplainedKernel kernel = tiled({.backend = "hopper",
                                    .name = variant.spec().name,
                                    .backward = job != Job::kForward,
                                    .own = own_side(job),
                                    .tile = variant.tile()},
                                   plan.boxes);
    if (variant.can_narrow())
      kernel.census.multiplied = kernel.census.multiplied / variant.other_rows() * variant.width;
    return kernel;
  }

  ExplainedKernel at_warp_level(const warp::Plan& plan) const {
    const SweepShape& shape = plan.variant.shape;
    ExplainedKernel kernel = {.backend = "warp-level",
                              .name = plan.variant.spec().name,
                              .backward = shape.sweep != Sweep::kForward,
                              .own = shape.own_side(),
                              .tile = {kSweepMaskTile, kSweepMaskTile}};
    if (!on_grid()) return tiled(kernel, {});

    const bool owns_queries = kernel.own == Side::kQueries;
    kernel.tile = owns_queries ? TileShape{shape.warp_rows(), 0} : TileShape{0, shape.warp_rows()};
    (owns_queries ? kernel.query_box : kernel.key_box) = extents_of(plan.walk.boxes);
    kernel.census = count_runs(problem_.neighborhood, plan.walk.boxes, kernel.own, shape.own_rows(),
                               shape.warp_rows(), cells_);
    return kernel;
  }

 private:
  bool on_grid() const { return problem_.mask_kind == MaskKind::kNeighborhood; }

  std::vector<std::int64_t> extents_of(const Boxes& boxes) const {
    std::vector<std::int64_t> extents;
    for (int a = problem_.neighborhood.rank() - 1; a >= 0; --a) extents.push_back(boxes.axes[a].extent);
    return extents;
  }

  ExplainedKernel tiled(ExplainedKernel kernel, const NeighborhoodParams& boxes) const {
    if (on_grid()) {
      kernel.query_box = extents_of(boxes.queries);
      kernel.key_box = extents_of(boxes.keys);
    }
    kernel.census = count_tiles(problem_, kernel.tile, kernel.own, boxes, cells_);
    return kernel;
  }

  const Problem& problem_;
  int cells_;
};

std::vector<ExplainedKernel> gpu_kernels(const Problem& problem, bool differentiable, bool deterministic,
                                         int cells) {
  runtime::require(runtime::rehearsal() != nullptr, "a GPU's plan can be explained only in a rehearsal");
  runtime::require<Unsupported>(!decode::suits(problem),
                                "the decoding kernels take so few queries, and have no tiles to count");
  const runtime::Device& device = runtime::device(problem.device.device_id);
  const hopper::Capacity capacity = {device.sm_count, device.l2_bytes};
  const Explainer explainer(problem, cells);
  std::vector kernels = {hopper::serves(problem) ? explainer.on_hopper(Job::kForward, capacity)
                                                 : explainer.at_warp_level(warp::forward_plan(problem))};
  if (!differentiable) return kernels;

  if (hopper::serves(problem, {.deterministic = deterministic})) {
    for (const Job job : hopper::backward_jobs(problem, deterministic, capacity)) {
      const bool alternative = job == Job::kBackward && kernels.back().backward;
      kernels.emplace_back(explainer.on_hopper(job, capacity)).alternative = alternative;
    }
  } else {
    for (const warp::Plan& plan : warp::backward_plans(problem, deterministic))
      kernels.push_back(explainer.at_warp_level(plan));
  }
  return kernels;
}

}  // namespace

Explanation explain(const Problem& problem, bool deterministic, int cells) {
  runtime::require(1 <= cells && cells <= kMostCells, "cells is ", cells, ", but must be from 1 to ",
                   kMostCells);
  runtime::Carver nowhere;
  const Problem multiplied = needs_widening(problem) ? Widening(problem, nowhere).problem() : problem;
  std::vector<ExplainedKernel> kernels;
  if (problem.device.device_type == kDLCPU) {
    const Explainer explainer(multiplied, cells);
    kernels.push_back(explainer.on_cpu(/*backward=*/false));
    if (!problem.fp8) kernels.push_back(explainer.on_cpu(/*backward=*/true));
  } else {
    kernels = gpu_kernels(multiplied, !problem.fp8, deterministic, cells);
  }
  return {visible_pairs(problem, cells), std::move(kernels)};
}

}  // namespace tilesieve::attention
