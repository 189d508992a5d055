// The order in which the Hopper kernels take their work.
#include <gtest/gtest.h>

#include <algorithm>
#include <utility>

#include "attention_plan_fixtures.h"
#include "runtime/check.h"

namespace tilesieve::fixtures {
namespace {

using attention::MaskKind;
using attention::Problem;
using attention::hopper::make_plan;
using attention::hopper::Plan;
using Places = std::vector<std::pair<int, int>>;  // stream and rank

int any_divisor(Random& random, int number) {
  int divisor = random.between(1, number);
  while (number % divisor != 0) --divisor;
  return divisor;
}

Problem any_problem(Random& random) {
  const int heads = random.between(1, 6) * random.between(1, 6);
  const int queries = random.length(random.between(0, 1) == 0 ? 600 : 20000);
  const int keys = random.length(random.between(0, 1) == 0 ? 600 : 20000);
  Problem problem = masked_problem(queries, keys, heads, any_divisor(random, heads));
  problem.batch = random.between(0, 4);
  problem.head_size = problem.value_size = 64 * random.between(1, 2);
  problem.softcap = random.between(0, 1);
  problem.mask_kind = static_cast<MaskKind>(random.between(0, 2));
  problem.mask.heads_per_plane = any_divisor(random, heads);
  return problem;
}

template <class Check>
void for_many_plans(Check check) {
  for (int seed = 0; seed < 600 && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const Problem problem = any_problem(random);
    const attention::hopper::Capacity capacity = {random.between(1, 144), random.between(1, 60) << 20};
    for (const Job job : {Job::kForward, Job::kBackward, Job::kDq, Job::kDkv}) {
      check(problem, make_plan(problem, job, capacity), random);
    }
  }
}

Places places_of(const std::vector<Schedule::Ticket>& tickets) {
  Places places;
  for (const Schedule::Ticket& ticket : tickets) places.emplace_back(ticket.place.stream, ticket.place.rank);
  return places;
}

// The streams from `first` up to `end`, side by side.
void append_section(Places& places, int first, int end, int ranks) {
  for (int rank = 0; rank < ranks; ++rank) {
    for (int stream = first; stream < end; ++stream) places.emplace_back(stream, rank);
  }
}

int even_work(int /*stream*/, int /*rank*/) { return 5; }

TEST(Schedule, ValidTicketsCoverEachTileOnceWhateverTheWork) {
  int early = 0;
  for_many_plans([&](const Problem& problem, const Plan& plan, Random& random) {
    const bool forward = plan.variant.owns_queries();
    const int tiles = forward ? ceil_div(problem.query_length, plan.variant.tile().queries)
                              : ceil_div(problem.key_length, plan.variant.tile().keys);
    const int streams = problem.batch * problem.heads / plan.schedule.streams.heads;
    std::vector<std::vector<int>> work(streams, std::vector<int>(tiles));
    for (std::vector<int>& ranks : work) {
      std::ranges::generate(ranks, [&] { return random.between(0, 1 << random.between(0, 10)); });
    }

    const auto tickets =
        valid_tickets(plan.schedule, [&](int stream, int rank) { return work.at(stream).at(rank); });
    early += static_cast<int>(std::ranges::count(tickets, true, &Schedule::Ticket::early));
    Places places = places_of(tickets);
    std::ranges::sort(places);
    Places all;
    for (int stream = 0; stream < streams; ++stream) append_section(all, stream, stream + 1, tiles);
    EXPECT_EQ(places, all);
  });
  EXPECT_GT(early, 100);
}

TEST(Schedule, SectionsAreContiguousAndTheShortOneIsFirst) {
  int with_a_short_section = 0;
  for_many_plans([&](const Problem&, const Plan& plan, Random&) {
    const int count = plan.schedule.streams.count;
    const int width = plan.schedule.streams.per_section;
    with_a_short_section += count % width != 0 ? 1 : 0;
    Places expected;
    for (int end = count % width; end <= count; end += width) {
      append_section(expected, std::max(end - width, 0), end, plan.schedule.tiles);
    }
    EXPECT_EQ(places_of(valid_tickets(plan.schedule, even_work)), expected);
  });
  EXPECT_GT(with_a_short_section, 100);
}

TEST(Schedule, OutliersOfTheLastStreamsComeBeforeAllTheirOtherTiles) {
  int checked = 0;
  for_many_plans([&](const Problem&, const Plan& plan, Random&) {
    const Schedule& schedule = plan.schedule;
    if (schedule.early_streams == 0 || schedule.tiles < 2) return;
    ++checked;
    const int first = schedule.streams.count - schedule.early_streams;
    Places places = places_of(valid_tickets(schedule, [](int, int rank) { return rank == 0 ? 100 : 5; }));
    std::erase_if(places, [&](const auto& place) { return place.first < first; });
    places.resize(schedule.early_streams);
    Places outliers;
    append_section(outliers, first, schedule.streams.count, 1);
    EXPECT_EQ(places, outliers);
  });
  EXPECT_GT(checked, 20);
}

TEST(Plan, StreamsTakeEachHeadOnceAndSpanOneKvHeadAndOneMaskPlane) {
  int with_several_heads = 0;
  for_many_plans([&](const Problem& problem, const Plan& plan, Random&) {
    const Streams& streams = plan.schedule.streams;
    const int group = problem.heads / problem.kv_heads;
    const int plane = problem.mask_kind == MaskKind::kIntervals ? int{problem.mask.heads_per_plane} : group;
    with_several_heads += streams.heads > 1 ? 1 : 0;
    EXPECT_TRUE(!plan.variant.owns_queries() || streams.heads == 1);
    EXPECT_EQ(streams.count * streams.heads, problem.batch * problem.heads);
    for (int stream = 0; stream < streams.count; ++stream) {
      const int first = streams.first_head(stream);
      const int last = first + streams.heads - 1;
      ASSERT_EQ(streams.batch(stream) * problem.heads + first, stream * streams.heads);
      ASSERT_EQ(first / group, last / group);
      ASSERT_EQ(first / plane, last / plane);
    }
  });
  EXPECT_GT(with_several_heads, 50);
}

// tests/attention/test_long.py picks its sizes to reach these two paths.

TEST(Plan, SplitsHeadsOnlyWhereItemsAreKnownToBeLong) {
  Problem problem = masked_problem(16384, 16384, 16, 4);
  for (const auto& [queries, heads] : {std::pair(0, 4), {768, 4}, {16384, 1}}) {
    problem.most_queries_per_key = queries;
    EXPECT_EQ(make_plan(problem, Job::kBackward, kH100).schedule.streams.heads, heads);
  }
}

TEST(Plan, PairsBlocksFrom4096QueriesOn) {
  for (const int queries : {4095, 4096}) {
    Problem problem = masked_problem(queries, 1, 1, 1);
    problem.mask_kind = MaskKind::kCausal;
    EXPECT_EQ(make_plan(problem, Job::kForward, kH100).variant.paired, queries == 4096);
  }
}

TEST(Plan, HasEarlyTicketsFor15HeadsOf4300Tokens) {
  for (const Job job : {Job::kForward, Job::kBackward}) {
    const Schedule schedule = make_plan(masked_problem(4300, 4300, 15, 15), job, kH100).schedule;
    EXPECT_EQ(schedule.early_streams, 12);
    EXPECT_EQ(int{schedule.early_ranks}, 2);
  }
}

TEST(Plan, RefusesMoreTilesThanTicketsCanNumber) {
  const Problem problem = masked_problem(kMaxTokens, kMaxTokens, 129, 129);
  EXPECT_THROW(make_plan(problem, Job::kForward, kH100), Unsupported);
}

}  // namespace
}  // namespace tilesieve::fixtures
