#include "attention/warp_sums.h"

#include "attention/variants.h"
#include "attention/warp_variants.h"

namespace tilesieve::attention::warp {
namespace {

using Pass = PassVariant::Pass;

AlignedRows aligned(const StridedRows& rows) {
  return {rows.first.data, rows.batch_stride, rows.first.token_stride, rows.head_stride};
}

}  // namespace

bool may_sum_dq(const Problem& problem, bool deterministic) {
  constexpr int kMostKeysWithoutSums = 2 * kSweepMaskTile;  // two more products cost less than their traffic
  const int group = problem.heads / problem.kv_heads;
  // A block takes all heads of a group, and blanks the keys that the first does not see.
  const bool one_mask =
      problem.mask_kind != MaskKind::kIntervals || problem.mask.heads_per_plane % group == 0;
  const Demand demand = {Sweep::kKeyGradient, problem.element, problem.head_size, problem.value_size,
                         problem.mask_kind};
  return !deterministic && one_mask && problem.key_length > kMostKeysWithoutSums && problem.batch > 0 &&
         problem.query_length > 0 &&
         can_sum_dq(demand, runtime::device(problem.device.device_id).max_shared_bytes);
}

DqSums::DqSums(const Problem& problem, runtime::Carver& carver)
    : problem_(problem),
      squares_{nullptr, problem.heads, ceil_div(problem.query_length, DqSquares::kQueries)} {
  const std::int64_t rows = std::int64_t{runs()} * DqSquares::kQueries;
  squares_.sums = carver.take<float>(rows * DqSquares::kChannels);
}

void DqSums::open(const SweepParams& params, Stream stream) const {
  const QueryScratch scratch = {nullptr, squares_.sums, squares_.heads, squares_.runs,
                                static_cast<RowTerms<1>*>(params.scratch.row_terms)};
  runtime::kernel_for(PassVariant{Pass::kDelta, problem_.element, DqSquares::kQueries},
                      runtime::device(problem_.device.device_id))
      .launch({.grid = {runs()}, .threads = kPassThreads}, stream,
              DeltaParams<MaskParams>{.out = aligned(params.out),
                                      .d_out = aligned(params.d_out),
                                      .lse = params.lse,
                                      .d_lse = params.d_lse,
                                      .scratch = scratch,
                                      .mask = problem_.mask,
                                      .value_chunks = problem_.value_size / 8,
                                      .sum_quads = DqSquares::kQueries * DqSquares::kChannels / 4});
}

void DqSums::close(const SweepParams& params, Stream stream) const {
  runtime::kernel_for(PassVariant{Pass::kRound, problem_.element}, runtime::device(problem_.device.device_id))
      .launch({.grid = {runs()}, .threads = kPassThreads}, stream,
              RoundParams{squares_, aligned(params.d_q), problem_.query_length, problem_.head_size,
                          params.scale});
}

}  // namespace tilesieve::attention::warp
