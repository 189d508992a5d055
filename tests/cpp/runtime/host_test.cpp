#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <latch>
#include <thread>
#include <vector>

#include "runtime/check.h"
#include "runtime/parallel.h"
#include "runtime/tensor.h"

namespace tilesieve::runtime {
namespace {

using testing::StrEq;
using testing::ThrowsMessage;

TEST(Tensor, ReadsNullStridesAsRowMajor) {
  std::array<std::int64_t, 3> sizes{2, 3, 5};
  std::array<float, 31> memory{};
  const Tensor tensor{
      .data = memory.data(), .ndim = 3, .dtype = {kDLFloat, 32, 1}, .shape = sizes.data(), .byte_offset = 4};
  EXPECT_EQ(stride(tensor, 0), 15);
  EXPECT_EQ(stride(tensor, 2), 1);
  EXPECT_EQ(element_count(tensor), 30);
  EXPECT_EQ(element_type(tensor), ElementType::kFloat32);
  EXPECT_EQ(data<float>(tensor), &memory[1]);
  EXPECT_TRUE(has_shape(tensor, {2, 3, 5}));
  EXPECT_FALSE(has_shape(tensor, {2, 3}));
}

TEST(Tensor, ContiguityIgnoresStridesThatAreNeverUsed) {
  const auto contiguous = [](std::array<std::int64_t, 2> sizes, std::array<std::int64_t, 2> strides) {
    return is_contiguous({.ndim = 2, .shape = sizes.data(), .strides = strides.data()});
  };
  EXPECT_TRUE(contiguous({2, 3}, {3, 1}));
  EXPECT_TRUE(contiguous({1, 3}, {99, 1}));
  EXPECT_TRUE(contiguous({0, 3}, {99, 7}));
  EXPECT_FALSE(contiguous({2, 3}, {4, 1}));
  EXPECT_FALSE(contiguous({2, 3}, {1, 2}));
}

TEST(Require, PrintsTensorsAsAFrameworkWould) {
  std::array<std::int64_t, 2> sizes{2, 3};
  const Tensor q{.device = {kDLCUDA, 1}, .ndim = 2, .dtype = {kDLBfloat, 16, 1}, .shape = sizes.data()};
  EXPECT_THAT([&] { require(false, "q is ", q.dtype, ' ', shape(q), " on ", q.device, ", not ", kInt32); },
              ThrowsMessage<InvalidArgument>(StrEq("q is bfloat16 [2, 3] on cuda:1, not int32")));
}

class ParallelFor : public testing::Test {
 protected:
  static constexpr int kWorkers = 4;

  ParallelFor() { set_worker_count(kWorkers); }
  ~ParallelFor() override { set_worker_count(before_); }

  static bool visits_each_index_once(int count) {
    std::vector<std::atomic<int>> visits(count);
    parallel_for(count, [&](std::int64_t index, int /*worker*/) { ++visits.at(index); });
    return std::count(visits.begin(), visits.end(), 1) == count;
  }

 private:
  int before_ = worker_count();
};

TEST_F(ParallelFor, VisitsEachIndexOnce) {
  for (const int count : {0, 1, 3, 1000}) EXPECT_TRUE(visits_each_index_once(count)) << count;
}

TEST_F(ParallelFor, RunsEveryWorkerAtOnce) {
  std::latch all_started(kWorkers);
  std::array<int, kWorkers> tasks{};
  parallel_for(kWorkers, [&](std::int64_t /*index*/, int worker) {
    ++tasks.at(worker);
    all_started.arrive_and_wait();
  });
  EXPECT_THAT(tasks, testing::Each(1));
}

TEST_F(ParallelFor, StopsAtAnExceptionAndRethrowsIt) {
  const auto endless = [] {
    parallel_for(std::int64_t{1} << 60,
                 [](std::int64_t index, int /*worker*/) { require(index != 50, "task ", index); });
  };
  EXPECT_THAT(endless, ThrowsMessage<InvalidArgument>(StrEq("task 50")));
}

TEST_F(ParallelFor, ServesSeveralCallersEachWithItsOwnCount) {
  std::array<std::jthread, 3> callers;
  for (std::jthread& caller : callers) {
    caller = std::jthread([] {
      set_worker_count(2);
      EXPECT_TRUE(visits_each_index_once(1000));
    });
  }
  for (std::jthread& caller : callers) caller.join();
  EXPECT_EQ(worker_count(), kWorkers);
}

TEST_F(ParallelFor, WorksInAForkedChild) {
  ASSERT_TRUE(visits_each_index_once(100));
  EXPECT_EXIT(_exit(visits_each_index_once(100) ? 0 : 1), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace tilesieve::runtime
