#include "attention/hopper_plan.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "attention/box_plan.h"
#include "attention/gpu_arguments.h"
#include "runtime/check.h"

namespace tilesieve::attention::hopper {
namespace {

// With fewer items than this for each SM, uneven ones leave SMs idle at the end.
constexpr int kItemsPerSm = 3;

// Writing and adding up one item's part of dK and dV delays a launch as much as this many queries do an item.
constexpr int kQueriesPerPart = 4;

// Below this, the rows and tiles that a pair's taller tile wastes cost more than sharing the others saves.
constexpr int kFewestPairedTokens = 4096;

// An outlier that meets every tile lasts about as long as this many streams of a typical sparse mask.
constexpr int kEarlyStreams = 12;
// Outliers are few by nature: one rank in this many is examined.
constexpr int kRanksPerEarlyRank = 32;

// A backward item takes as many query heads as share a KV head and a mask, summing their dK and dV in
// registers, unless that leaves too few items. Only a sequence's sums can be split.
int backward_heads_per_stream(const Problem& problem, int tiles, int sm_count) {
  int shared = problem.heads / problem.kv_heads;
  if (problem.mask_kind == MaskKind::kNeighborhood) return shared;
  if (problem.mask_kind == MaskKind::kIntervals) shared = std::gcd(shared, int{problem.mask.heads_per_plane});
  if (problem.mask.blocks.data != nullptr)
    shared = std::gcd(shared, int{problem.mask.blocks.heads_per_plane});
  const std::int64_t single_head_items = std::int64_t{problem.batch} * problem.heads * tiles;
  int heads =
      static_cast<int>(std::clamp<std::int64_t>(single_head_items / sm_count / kItemsPerSm, 1, shared));
  while (shared % heads != 0) --heads;
  if (problem.most_queries_per_key == 0) return heads;

  // The longest item may be the last to start. Both terms count the time that an item takes for one query.
  const auto loss = [&](int count) {
    return std::int64_t{count} * problem.most_queries_per_key +
           (count < shared ? kQueriesPerPart * single_head_items / count : 0);
  };
  for (int fewer = heads - 1; fewer > 0; --fewer) {
    if (shared % fewer == 0 && loss(fewer) < loss(heads)) heads = fewer;
  }
  return heads;
}

// How many streams can have in L2 what their items read over and over. Each half of an H100's L2 keeps its
// own copy of what its SMs read, and the data read once needs room too.
std::int64_t streams_in_l2(const Problem& problem, Job job, int heads_per_stream, int l2_bytes) {
  const int row_bytes = (problem.head_size + problem.value_size) * (problem.fp8 ? 1 : 2) +
                        (job == Job::kBackward ? /*the sums of dQ*/ 4 * problem.head_size : 0);
  const auto fitting = [&](std::int64_t tokens) {
    return std::max<std::int64_t>(l2_bytes / 3 / (std::max<std::int64_t>(tokens, 1) * row_bytes), 1);
  };
  if (own_side(job) == Side::kQueries)
    return fitting(problem.key_length) * (problem.heads / problem.kv_heads);
  return fitting(std::int64_t{problem.query_length} * heads_per_stream);
}

}  // namespace

HeadShape head_shape(const Problem& problem) {
  return attention::head_shape(problem.head_size, problem.value_size).value_or(HeadShape{});
}

MainVariant variant_for(const Problem& problem, Job job) {
  MainVariant variant = {
      .job = job,
      .element = problem.element,
      .shape = head_shape(problem),
      .mask = problem.mask_kind,
      .score_form = score_form(problem),
      .rank = problem.mask_kind == MaskKind::kNeighborhood ? problem.neighborhood.rank() : 0,
      .fp8 = problem.fp8.has_value(),
      .maxima = job == Job::kForward && problem.maxima_block != 0};
  variant.paired = variant.can_pair() && problem.query_length >= kFewestPairedTokens;
  variant.tall = variant.can_be_tall() && problem.mask.blocks.data == nullptr;  // it would straddle blocks
  return variant;
}

// Under a short mask the sums of dQ are most of the one kernel's traffic, unless they stay in L2. Calls that
// large also do not feel the idle launches. Both sets of kernels must lay their scratch out alike.
std::span<const Job> backward_jobs(const Problem& problem, bool deterministic, Capacity capacity) {
  static constexpr std::array kEither = {Job::kDq, Job::kDkv, Job::kBackward};
  const auto jobs = attention::backward_jobs(head_shape(problem), score_form(problem), deterministic);
  const auto query_tile = [&](Job job) { return variant_for(problem, job).tile().queries; };
  const std::int64_t sum_bytes =
      std::int64_t{4} * problem.batch * problem.heads * problem.query_length * problem.head_size;
  const bool may_be_short = problem.mask_kind == MaskKind::kIntervals &&
                            score_form(problem) == ScoreForm::kScaled &&
                            sum_bytes > std::int64_t{2} * capacity.l2_bytes;
  const bool has_choice =
      jobs.back() == Job::kBackward && query_tile(Job::kDkv) == query_tile(Job::kBackward);
  return may_be_short && has_choice ? kEither : jobs;
}

Plan make_plan(const Problem& problem, Job job, Capacity capacity) {
  MainVariant variant = variant_for(problem, job);
  const bool owns_queries = variant.owns_queries();
  const TileShape tile = variant.tile();
  int query_tiles = ceil_div(problem.query_length, tile.queries);
  int key_tiles = ceil_div(problem.key_length, tile.keys);
  NeighborhoodParams boxes = {};
  if (problem.mask_kind == MaskKind::kNeighborhood) {
    boxes = plan_boxes(problem.neighborhood, tile.queries, tile.keys,
                       owns_queries ? Placement::kFloating : Placement::kFixed);
    if (variant.can_narrow()) variant.width = seen_width(boxes);
    query_tiles = boxes.queries.count;
    if (!owns_queries) key_tiles = boxes.keys.count + ceil_div(boxes.grid.extra_keys, tile.keys);
  }
  const std::int64_t all_tiles =
      std::int64_t{problem.batch} * problem.heads * std::max({query_tiles, key_tiles, 1});
  runtime::require<Unsupported>(all_tiles <= kMaxTokens, "batch x heads x tiles is ", all_tiles,
                                ", but one call on the GPU takes at most ", kMaxTokens);

  const int heads_per_stream =
      owns_queries
          ? 1
          : backward_heads_per_stream(problem, key_tiles, ceil_div(capacity.sm_count, variant.blocks()));
  const int streams_per_batch = problem.heads / heads_per_stream;
  const int streams = problem.batch * streams_per_batch;
  const auto section = static_cast<int>(
      std::clamp<std::int64_t>(streams, 1, streams_in_l2(problem, job, heads_per_stream, capacity.l2_bytes)));
  const int tiles = owns_queries ? query_tiles : key_tiles;
  const bool has_outliers =
      problem.mask_kind == MaskKind::kIntervals || (!owns_queries && boxes.grid.extra_keys > 0);
  const bool uneven = has_outliers && section < std::min(streams, kEarlyStreams);
  return {variant,
          score_scale(problem),
          {.streams = {streams, streams_per_batch, heads_per_stream, section},
           .tiles = tiles,
           .early_streams = uneven ? std::min(streams, kEarlyStreams) : 0,
           .early_ranks = ceil_div(tiles, kRanksPerEarlyRank)},
          query_tiles,
          boxes};
}

}  // namespace tilesieve::attention::hopper
