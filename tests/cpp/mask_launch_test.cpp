// The host's side of building a mask on a GPU, against the fake driver.
#include "fake_gpu.h"
#include "mask_fixtures.h"

namespace tilesieve::fixtures {
namespace {

using fake_cuda::state;

class MaskLaunch : public FakeGpu {
 protected:
  static Tensor on_gpu(Tensor tensor) {
    tensor.device = {kDLCUDA, fake_cuda::kHopper};
    return tensor;
  }

  // Returns the number of launches.
  static std::size_t prepare(const masks::Description& description) {
    const masks::Requirements needs = masks::check(description);
    std::array shape = {needs.batch, needs.heads, mask_words(needs.query_length, needs.key_length)};
    std::vector<int> words(shape[0] * shape[1] * shape[2]);
    std::vector<char> scratch(needs.workspace_bytes);
    state().launches.clear();
    masks::prepare(description, on_gpu(int32_tensor(words.data(), shape)), {scratch.data(), scratch.size()},
                   nullptr);
    return state().launches.size();
  }
};

TEST_F(MaskLaunch, TakesAtMostThreeLaunchesOfKernelsThatNoSizeChanges) {
  for (const int64_t tokens : {1, 1000, 262144}) {
    const int compiled_before = state().compilations;
    std::vector<int> values(tokens);
    std::array<int64_t, 1> list_shape = {tokens};
    std::array<int64_t, 4> bounds_shape = {1, 1, tokens, 1};
    const Tensor list = on_gpu(int32_tensor(values.data(), list_shape));
    const std::vector<std::pair<masks::Description, int>> launches_of = {
        {masks::Intervals{on_gpu(int32_tensor(values.data(), bounds_shape)), true}, 2},
        {masks::Documents{.offsets = list, .tokens = tokens}, 2},
        {masks::Documents{.lengths = list, .tokens = tokens}, 3},
        {masks::Documents{.position_ids = list, .tokens = tokens}, 3},
    };
    for (const auto& [description, launches] : launches_of) EXPECT_EQ(prepare(description), launches);
    if (tokens > 1) {
      EXPECT_EQ(state().compilations, compiled_before);
    }
  }
}

TEST_F(MaskLaunch, OnlyTheDebugSwitchReadsValuesOnTheGpu) {
  // Read backwards, every other one: 0, 5, 4.
  std::array values = {4, 99, 5, 99, 0};
  std::array<int64_t, 1> shape = {3};
  int64_t stride = -2;
  Tensor offsets = on_gpu(int32_tensor(&values.back(), shape));
  offsets.strides = &stride;
  const auto build = [&] { return prepare(masks::Documents{.offsets = offsets, .tokens = 8}); };
  EXPECT_EQ(build(), 2);

  runtime::set_debug_enabled(true);
  EXPECT_THAT(build, throws<InvalidArgument>("offsets[2] is 4 after 5"));
  EXPECT_TRUE(state().launches.empty());

  state().capturing = true;
  EXPECT_EQ(build(), 2);
}

TEST_F(MaskLaunch, RefusesValuesOnAnotherDevice) {
  std::array lengths = {3, 4};
  std::array<int64_t, 1> shape = {2};
  const masks::Documents documents = {.lengths = int32_tensor(lengths.data(), shape), .tokens = 7};
  EXPECT_THAT([&] { prepare(documents); },
              throws<InvalidArgument>("lengths is on cpu, but", "built on cuda:0"));
}

}  // namespace
}  // namespace tilesieve::fixtures
