#include "attention/hopper_plan.h"

#include <algorithm>
#include <limits>
#include <numbers>
#include <numeric>

#include "runtime/check.h"

namespace tilesieve::attention::hopper {
namespace {

// With fewer items than this for each SM, uneven ones leave SMs idle at the end.
constexpr int kItemsPerSm = 3;

// Below this, the rows and tiles that a taller query tile wastes cost more than sharing K and V saves.
constexpr int kFewestPairedQueries = 4096;

// An outlier that meets every tile lasts about as long as this many streams of a typical sparse mask.
constexpr int kEarlyStreams = 12;
// Outliers are few by nature: one rank in this many is examined.
constexpr int kRanksPerEarlyRank = 32;

ScoreForm score_form(const Problem& problem) {
  if (problem.softcap != 0) return ScoreForm::kSoftcapped;
  return problem.scale >= std::numeric_limits<float>::min() ? ScoreForm::kScaled : ScoreForm::kPrescaled;
}

ScoreScale score_scale(const Problem& problem) {
  double outer = problem.scale;
  if (score_form(problem) == ScoreForm::kSoftcapped) outer = problem.softcap;
  if (score_form(problem) == ScoreForm::kPrescaled) outer = 1;
  return {static_cast<float>(problem.scale / outer), static_cast<float>(outer * std::numbers::log2e)};
}

// A backward item takes as many query heads as share a KV head and a mask, summing their dK and dV in
// registers, unless that leaves too few items.
int backward_heads_per_stream(const Problem& problem, int tiles, int sm_count) {
  int shared = problem.heads / problem.kv_heads;
  if (problem.mask_kind == MaskKind::kIntervals) shared = std::gcd(shared, int{problem.mask.heads_per_plane});
  const std::int64_t single_head_items = std::int64_t{problem.batch} * problem.heads * tiles;
  int heads =
      static_cast<int>(std::clamp<std::int64_t>(single_head_items / sm_count / kItemsPerSm, 1, shared));
  while (shared % heads != 0) --heads;
  return heads;
}

// How many streams can have in L2 what their items read over and over. Each half of an H100's L2 keeps its
// own copy of what its SMs read, and the data read once needs room too.
std::int64_t streams_in_l2(const Problem& problem, Direction direction, int heads_per_stream, int l2_bytes) {
  const auto fitting = [&](std::int64_t tokens, int bytes_per_channel) {
    const std::int64_t bytes = std::max<std::int64_t>(tokens, 1) * problem.head_size * bytes_per_channel;
    return std::max<std::int64_t>(l2_bytes / 3 / bytes, 1);
  };
  if (direction == Direction::kForward) {
    return fitting(problem.key_length, /*K and V*/ 4) * (problem.heads / problem.kv_heads);
  }
  return fitting(std::int64_t{problem.query_length} * heads_per_stream, /*Q, dO and the sums of dQ*/ 8);
}

}  // namespace

Plan make_plan(const Problem& problem, Direction direction, Capacity capacity) {
  MainVariant variant{direction, problem.element, problem.head_size, problem.mask_kind, score_form(problem)};
  variant.paired = variant.can_pair() && problem.query_length >= kFewestPairedQueries;
  const int query_tiles = ceil_div(problem.query_length, variant.tile().queries);
  const int key_tiles = ceil_div(problem.key_length, variant.tile().keys);
  const std::int64_t all_tiles =
      std::int64_t{problem.batch} * problem.heads * std::max({query_tiles, key_tiles, 1});
  runtime::require<Unsupported>(all_tiles <= kMaxTokens, "batch x heads x tiles is ", all_tiles,
                                ", but one call on the GPU takes at most ", kMaxTokens);

  const bool forward = direction == Direction::kForward;
  const int heads_per_stream = forward ? 1 : backward_heads_per_stream(problem, key_tiles, capacity.sm_count);
  const int streams_per_batch = problem.heads / heads_per_stream;
  const int streams = problem.batch * streams_per_batch;
  const auto section = static_cast<int>(std::clamp<std::int64_t>(
      streams, 1, streams_in_l2(problem, direction, heads_per_stream, capacity.l2_bytes)));
  const int tiles = forward ? query_tiles : key_tiles;
  const bool uneven = problem.mask_kind == MaskKind::kIntervals && section < std::min(streams, kEarlyStreams);
  return {variant,
          score_scale(problem),
          {.streams = {streams, streams_per_batch, heads_per_stream, section},
           .tiles = tiles,
           .early_streams = uneven ? std::min(streams, kEarlyStreams) : 0,
           .early_ranks = ceil_div(tiles, kRanksPerEarlyRank)}};
}

}  // namespace tilesieve::attention::hopper
