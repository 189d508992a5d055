#include "attention/cpu.h"

#include "attention/box_plan.h"
#include "attention/cpu/backward.h"
#include "attention/cpu/forward.h"
#include "masks/dense.h"
#include "masks/intervals.h"

namespace tilesieve::attention::cpu {
namespace {

constexpr int kQueryTile = kSequenceTile.queries;
constexpr int kKeyTile = kSequenceTile.keys;

using GridMask = NeighborhoodMask<kGridTile.queries, kGridTile.keys>;

template <template <class, class> class Pass, class T, class Use>
auto with_pass_in(const Problem& problem, Placement key_boxes, Use use) {
  const Context<T> context{problem, supported_kernels<T>().front()};
  if (problem.mask_kind == MaskKind::kNeighborhood) {
    return use(Pass<T, GridMask>(
        context, plan_boxes(problem.neighborhood, GridMask::kQueryTile, GridMask::kKeyTile, key_boxes)));
  }
  if (problem.mask_kind == MaskKind::kIntervals) {
    return use(Pass<T, IntervalMask<kQueryTile, kKeyTile>>(context, problem.mask));
  }
  if (problem.mask_kind == MaskKind::kCausal) {
    return use(Pass<T, CausalMask<kQueryTile, kKeyTile>>(context, problem.mask));
  }
  return use(Pass<T, DenseMask<kQueryTile, kKeyTile>>(context, problem.mask));
}

// Calls `use` with the Pass for the problem's arithmetic type and mask.
template <template <class, class> class Pass, class Use>
auto with_pass(const Problem& problem, Placement key_boxes, Use use) {
  return problem.element == ElementType::kFloat64 ? with_pass_in<Pass, double>(problem, key_boxes, use)
                                                  : with_pass_in<Pass, float>(problem, key_boxes, use);
}

}  // namespace

std::size_t forward_workspace(const Problem& problem) {
  return with_pass<Forward>(problem, Placement::kFloating,
                            [](const auto& pass) { return pass.workspace_bytes(); });
}

void forward(const Problem& problem, const Results& results, Workspace workspace) {
  with_pass<Forward>(problem, Placement::kFloating, [&](const auto& pass) { pass.run(results, workspace); });
}

std::size_t backward_workspace(const Problem& problem) {
  return with_pass<Backward>(problem, Placement::kFixed,
                             [](const auto& pass) { return pass.workspace_bytes(); });
}

void backward(const Problem& problem, const Results& results, const Gradients& gradients,
              Workspace workspace) {
  with_pass<Backward>(problem, Placement::kFixed,
                      [&](const auto& pass) { pass.run(results, gradients, workspace); });
}

}  // namespace tilesieve::attention::cpu
