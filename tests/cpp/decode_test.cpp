// How a GPU's blocks divide a decoding call, and which kernels such a call launches.
#include <map>
#include <numeric>
#include <set>

#include "attention/decode/gpu.h"
#include "attention/decode/plan.h"
#include "attention/gpu.h"
#include "fake_gpu.h"
#include "mask_fixtures.h"

namespace tilesieve::attention::decode {
namespace {

using fixtures::Random;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

struct Taken {
  int crew;
  Segment segment;
  Range merged_crews;
};

// For each bundle, its segments in the crews' order.
std::vector<std::vector<Taken>> divide(const Crews& crews, const std::vector<int>& steps) {
  std::vector<int64_t> starts = {0};
  for (const int count : steps) starts.push_back(starts.back() + cost_of(count));
  std::vector<std::vector<Taken>> taken(steps.size());
  for (int crew = 0; crew < crews.count; ++crew) {
    const Share share(crews, crew, starts.back());
    for (std::size_t bundle = 0; bundle < steps.size(); ++bundle) {
      if (std::max(starts[bundle], share.begin()) >= std::min(starts[bundle + 1], share.end())) continue;
      taken[bundle].push_back({crew, share.segment(starts[bundle], steps[bundle]),
                               share.crews_of(starts[bundle], steps[bundle])});
    }
  }
  return taken;
}

template <class Check>
void for_each_division(Check check) {
  for (int seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    std::vector<int> steps(random.between(1, seed % 2 == 0 ? 4 : 200));
    for (int& count : steps) count = random.between(0, 1 << random.between(0, 26));
    if (seed % 3 == 0) std::ranges::generate(steps, [&] { return random.between(0, 5); });
    const Crews crews = {.count = random.between(1, 130),
                         .size = random.between(1, 3),
                         .bundles = static_cast<int>(steps.size()),
                         .least_share = random.between(1, 8)};
    check(crews, steps, divide(crews, steps));
  }
}

TEST(DecodeShares, EachStepIsTakenOnceByTheCrewsThatAreMerged) {
  for_each_division([](const Crews&, const std::vector<int>& steps, const auto& bundles) {
    for (std::size_t bundle = 0; bundle < steps.size(); ++bundle) {
      const std::vector<Taken>& taken = bundles[bundle];
      ASSERT_FALSE(taken.empty());
      const Range merged = taken.front().merged_crews;
      ASSERT_EQ(merged.end - merged.begin, std::ssize(taken));
      int next_step = 0;
      for (int i = 0; i < std::ssize(taken); ++i) {
        ASSERT_EQ(taken[i].crew, merged.begin + i);
        ASSERT_EQ(taken[i].segment.opens, i == 0);
        ASSERT_EQ(taken[i].segment.is_whole(), taken.size() == 1);
        ASSERT_EQ(taken[i].segment.steps.begin, next_step);
        next_step = taken[i].segment.steps.end;
      }
      ASSERT_EQ(next_step, steps[bundle]);
    }
  });
}

TEST(DecodeShares, NoCrewHasMoreThanItsShare) {
  for_each_division([](const Crews& crews, const std::vector<int>& steps, const auto& bundles) {
    std::map<int, int64_t> loads;
    for (const auto& taken : bundles) {
      for (const Taken& each : taken) loads[each.crew] += each.segment.steps.end - each.segment.steps.begin;
    }
    const int64_t total = std::accumulate(steps.begin(), steps.end(), int64_t{kOpeningCost} * crews.bundles);
    for (const auto& [crew, load] : loads)
      ASSERT_LE(load, std::max<int64_t>(total / crews.count + 1, crews.least_share));
  });
}

TEST(DecodeShares, PartsHavePlacesOfTheirOwn) {
  for_each_division([](const Crews& crews, const std::vector<int>&, const auto& bundles) {
    const Parts parts = {.rows = 2};
    std::set<int64_t> places;
    for (const auto& taken : bundles) {
      for (const Taken& each : taken) {
        for (int i = 0; i < crews.size * parts.rows && !each.segment.is_whole(); ++i) {
          const int64_t place = parts.index(crews, each.crew, each.segment.opens, i / 2, i % 2);
          ASSERT_TRUE(0 <= place && place < parts.count(crews) && places.insert(place).second);
        }
      }
    }
  });
}

// The fake driver runs no kernel, so nothing is behind the tensors' addresses.
class Decoding : public FakeGpu {
 protected:
  Decoding() { fake_cuda::state().static_shared_bytes = 0; }

  Problem problem_of(int queries, int keys, int heads = 32, int kv_heads = 8, int size = 128) {
    const auto operand = [&](int index, std::int64_t tokens, std::int64_t count) {
      return Operand{&storage_.at(16 * static_cast<std::size_t>(index)), tokens * count * size, count * size,
                     size, 1};
    };
    return {.device = {kDLCUDA, fake_cuda::kHopper},
            .element = ElementType::kBFloat16,
            .batch = 3,
            .query_length = queries,
            .key_length = keys,
            .heads = heads,
            .kv_heads = kv_heads,
            .head_size = size,
            .value_size = size,
            .scale = 1,
            .mask_kind = MaskKind::kCausal,
            .mask = {.query_length = queries, .key_length = keys, .heads_per_plane = heads},
            .q = operand(0, queries, heads),
            .k = operand(1, keys, kv_heads),
            .v = operand(2, keys, kv_heads)};
  }

  static Plan plan_of(const Call& call) {
    return make_plan(call, runtime::device(fake_cuda::kHopper)).value();
  }

  // The sources of the kernels of attention's forward pass.
  std::vector<std::string> launched(const Problem& problem) {
    fake_cuda::state().launches.clear();
    gpu::forward(problem, {problem.q, {storage_.data()}}, {storage_.data(), storage_.size()}, nullptr);
    std::vector<std::string> sources;
    for (const auto& launch : fake_cuda::state().launches) sources.push_back(launch.cubin);
    return sources;
  }

 private:
  alignas(128) std::array<char, 1024> storage_{};
};

TEST_F(Decoding, EveryRowIsInOneStrandAndACrewsStrandsAreAlike) {
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const int kv_heads = random.between(1, 9);
    const int heads = kv_heads * random.between(1, 12);
    Problem problem = problem_of(random.between(1, seed % 4 == 0 ? 300 : 9), 1000, heads, kv_heads);
    const auto heads_per_plane = [&] { return heads / std::gcd(heads, random.between(1, 12)); };
    const unsigned char flag = 1;
    problem.mask.heads_per_plane = heads_per_plane();
    problem.mask.blocks = {.data = &flag, .heads_per_plane = heads_per_plane()};
    const auto [shape, work, crews] = plan_of(Call::of(problem));

    std::set<std::array<int, 3>> rows;
    for (int index = 0; index < crews.bundles * crews.size; ++index) {
      const Strand strand = work.packing.strand(index);
      const Strand leader = work.packing.strand(crews.strand(index / crews.size, 0));
      const int end = std::min<int>(strand.first_row + shape.rows(), work.packing.rows);
      for (int row = strand.first_row; row < end; ++row) {
        const int head = work.packing.head(strand, row);
        ASSERT_TRUE(rows.insert({strand.batch, head, work.packing.query(row)}).second);
        ASSERT_EQ(strand.batch, leader.batch);
        ASSERT_EQ(head / (heads / kv_heads), strand.first_head / (heads / kv_heads));
        for (const Divisor plane : {problem.mask.heads_per_plane, problem.mask.blocks.heads_per_plane})
          ASSERT_EQ(head / plane, leader.first_head / plane);
        ASSERT_EQ(work.packing.query(row) / TileMask::kQueryTile, work.query_tile(leader));
      }
    }
    ASSERT_EQ(std::ssize(rows), Call::of(problem).rows());
  }
}

TEST_F(Decoding, ARouteHasOnlyTheStepsThatTheLengthAndTheWindowLeave) {
  Call call = Call::of(problem_of(2, 1 << 20));
  const std::array lengths = {1000, -5, kIntMax};
  call.cache.lengths = lengths.data();
  call.cache.length_stride = 1;
  call.reach.left = 100;
  const auto [shape, work, crews] = plan_of(call);
  ASSERT_EQ(crews.bundles, 3);
  const auto first_keys = [&](int bundle) {
    const Route<32, false> route(work, crews, bundle);
    std::vector<int> keys(route.steps());
    for (int step = 0; step < route.steps(); ++step)
      keys[step] = decltype(route)::first_key(route.tile(step), step);
    return keys;
  };
  EXPECT_THAT(first_keys(0), ElementsAre(896, 928, 960, 992));
  EXPECT_THAT(first_keys(1), ElementsAre());
  EXPECT_THAT(first_keys(2), ElementsAre((1 << 20) - 128, (1 << 20) - 96, (1 << 20) - 64, (1 << 20) - 32));
}

TEST_F(Decoding, ValuesThatAreTheKeysFirstChannelsAreReadOnce) {
  Problem problem = problem_of(1, 1000, 16, 1, 576);
  problem.value_size = 512;
  EXPECT_FALSE(plan_of(Call::of(problem)).shape.shared_kv);
  problem.v = problem.k;
  EXPECT_TRUE(plan_of(Call::of(problem)).shape.shared_kv);
  problem.v.token_stride *= 2;
  EXPECT_FALSE(plan_of(Call::of(problem)).shape.shared_kv);
}

TEST(DecodeShapes, HeadsUpTo576FitEveryGpu) {
  for (int size = 1; size <= 576; ++size) {
    for (const int rows : {1, 20, 1000}) {
      const auto shape = shape_for({ElementType::kFloat16, size, size, rows}, runtime::max_shared_bytes(89));
      ASSERT_TRUE(shape.has_value()) << size;
      EXPECT_LE(shape->shared_bytes(), runtime::max_shared_bytes(89));
      EXPECT_GE(shape->slices * shape->slice_columns, size);
      EXPECT_GE(shape->value_columns(), shape->slices * shape->slice_columns);
    }
  }
}

TEST_F(Decoding, AttentionTakesItsKernelsForAFewQueriesAgainstManyKeys) {
  Problem problem = problem_of(1, 5000);
  EXPECT_THAT(launched(problem), ElementsAre(HasSubstr("sm80_attend"), HasSubstr("merge")));
  problem.mask_kind = MaskKind::kIntervals;
  problem.device.device_id = fake_cuda::kAmpere;
  EXPECT_THAT(launched(problem),
              ElementsAre(HasSubstr("survey"), HasSubstr("sm80_attend"), HasSubstr("merge")));

  EXPECT_FALSE(suits(problem_of(17, 5000)));
  EXPECT_FALSE(suits(problem_of(1, 255)));
  EXPECT_FALSE(suits(problem_of(0, 5000)));
  problem.fp8.emplace();
  EXPECT_FALSE(suits(problem));
}

TEST_F(Decoding, ThePersistentBlocksDoNotStartBesideTheKernelBefore) {
  launched(problem_of(1, 5000));
  EXPECT_TRUE(fake_cuda::state().launches.front().attributes.empty());
  EXPECT_EQ(fake_cuda::state().launches.back().attributes.at(0).id,
            CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
}

TEST_F(Decoding, ForcingTheWarpLevelKernelsLeavesThemAllOfAttention) {
  runtime::set_warp_level_forced(true);
  const auto sources = launched(problem_of(1, 5000));
  runtime::set_warp_level_forced(false);
  EXPECT_THAT(sources, ElementsAre(HasSubstr("sm80_forward")));
}

}  // namespace
}  // namespace tilesieve::attention::decode
