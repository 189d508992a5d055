// What the norms refuse and how they say so, and where they find the rows of what they accept.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <deque>
#include <functional>
#include <random>
#include <vector>

#include "norm/checks.h"
#include "runtime/tensor.h"

namespace tilesieve::norm {
namespace {

using Sizes = std::vector<int64_t>;
using runtime::kInt32;
using runtime::kInt64;

constexpr DLDevice kCpu = {kDLCPU, 0};
constexpr DLDevice kGpu = {kDLCUDA, 1};
constexpr DLDataType kFloat16 = runtime::data_type(ElementType::kFloat16);
constexpr DLDataType kBFloat16 = runtime::data_type(ElementType::kBFloat16);
constexpr DLDataType kFloat32 = runtime::data_type(ElementType::kFloat32);
constexpr DLDataType kFloat64 = runtime::data_type(ElementType::kFloat64);

// The checks read no values, so all tensors start at one address.
class NormChecks : public testing::Test {
 protected:
  Tensor tensor(Sizes sizes, DLDataType type = kBFloat16, Sizes strides = {}) {
    return {.data = memory.data(),
            .device = kCpu,
            .ndim = static_cast<int>(sizes.size()),
            .dtype = type,
            .shape = lists_.emplace_back(std::move(sizes)).data(),
            .strides = strides.empty() ? nullptr : lists_.emplace_back(std::move(strides)).data()};
  }

  // Arguments that are all right.
  void mend() {
    out = tensor({4, 8});
    rms = {out, tensor({8})};
    residual = {out, out};
    rms_gradients = {out, out, out, rms.weight};
    poly = {.x = out,
            .mul = out,
            .weight = tensor({5, 3}),
            .bias = tensor({5, 1}),
            .experts = ExpertRows{.offsets = tensor({2}, kInt32), .first_expert = 3},
            .scores = tensor({4}, kFloat32),
            .clamp = 1};
    poly_gradients = {out, out, out, poly.weight, poly.bias, poly.scores};
  }

  void use_ids() { poly.experts = {.ids = tensor({2, 2}, kInt64), .expert_map = tensor({7}, kInt32)}; }

  void SetUp() override { mend(); }

  // Of the arguments as they are now, which it then mends.
  template <class Error = InvalidArgument>
  void expect_refusal(const char* message) {
    EXPECT_THAT(check, testing::ThrowsMessage<Error>(testing::HasSubstr(message)));
    mend();
    EXPECT_NO_THROW(check());
  }

  alignas(16) std::array<char, 16> memory = {};
  Tensor out = {};
  RmsNorm rms = {};
  Residual residual = {};
  RmsNormGradients rms_gradients = {};
  PolyNorm poly = {};
  PolyNormGradients poly_gradients = {};
  std::function<void()> check = [this] { checked(rms, residual, out); };

 private:
  std::deque<Sizes> lists_;
};

TEST_F(NormChecks, NamesTheFaultInX) {
  rms.x.device = {kDLVulkan, 0};
  expect_refusal<Unsupported>("but the norms run on the CPU and on CUDA devices");
  rms.x.dtype = kInt32;
  expect_refusal("x has dtype int32, but must be float16, bfloat16, float32 or float64");
  rms.x.dtype = kFloat64;
  rms.x.device = kGpu;
  expect_refusal<Unsupported>("x has dtype float64, but on a GPU must be float16, bfloat16 or float32");
  rms.x = tensor({});
  expect_refusal("x has shape [], but its last axis must have 1 to 16777216 elements");
  rms.x = tensor({4, 0});
  expect_refusal("x has shape [4, 0], but its last axis must have 1 to");
  rms.x = tensor({(1 << 24) + 1});
  expect_refusal("x has shape [16777217], but its last axis must have 1 to");
  rms.x = tensor({1 << 16, 1 << 15, 8});
  expect_refusal<Unsupported>("x has 2147483648 rows, but one call takes at most");
  rms.x = tensor({4, 8}, kBFloat16, {1, 4});
  expect_refusal<Unsupported>("x has stride 4 on its last axis, but must have 1");
  rms.x.byte_offset = 1;
  expect_refusal("which must be a multiple of its element's size");
}

TEST_F(NormChecks, NamesTheFaultInRmsNormsForwardPass) {
  rms.eps = -1;
  expect_refusal("eps is -1, but must be finite and not negative");
  rms.eps = NAN;
  expect_refusal("eps is nan");
  rms.eps = INFINITY;
  expect_refusal("eps is inf");
  rms.weight = tensor({8}, kFloat16);
  expect_refusal("weight has dtype float16, but must have x's, bfloat16, or float32");
  rms = {tensor({4, 8}, kFloat64), tensor({8}, kFloat32)};
  expect_refusal("weight has dtype float32, but must have x's, float64");
  rms.weight = tensor({1, 8});
  expect_refusal("weight has shape [1, 8], but must be [8]");
  rms.weight = tensor({8}, kBFloat16, {2});
  expect_refusal("weight must be contiguous");
  rms.weight->device = kGpu;
  expect_refusal("weight is on cuda:1, but must be on x's device, cpu");
  rms.weight->dtype = kFloat32;
  rms.weight->byte_offset = 2;
  expect_refusal("weight starts at");
  residual.addend = tensor({8});
  expect_refusal("residual has shape [8], but must have x's, [4, 8]");
  residual.addend.dtype = kFloat32;
  expect_refusal("residual has dtype float32, but must be bfloat16");
  residual.sum = tensor({4, 8}, kBFloat16, {0, 1});
  expect_refusal("sum is written, so it must not be broadcast, as it is on axis 0");
  out = tensor({4, 8}, kBFloat16, {0, 1});
  expect_refusal("out is written, so it must not be broadcast");
  out.device = kGpu;
  expect_refusal("out is on cuda:1, but must be on x's device, cpu");
}

TEST_F(NormChecks, NamesTheFaultInRmsNormsGradients) {
  check = [this] { checked(rms, rms_gradients); };
  rms_gradients.d_out = tensor({4, 8}, kBFloat16, {0, 0});
  expect_refusal<Unsupported>("d_out has stride 0 on its last axis, but must have 1");
  rms_gradients.d_sum->dtype = kFloat16;
  expect_refusal("d_sum has dtype float16, but must be bfloat16");
  rms_gradients.d_x = tensor({32});
  expect_refusal("d_x has shape [32], but must have x's, [4, 8]");
  rms.weight.reset();
  expect_refusal("d_weight is given, but there is no weight");
  rms_gradients.d_weight = tensor({8, 1});
  expect_refusal("d_weight has shape [8, 1], but must be [8]");
  rms.weight->dtype = kFloat32;
  expect_refusal("d_weight has dtype bfloat16, but must be float32");
}

TEST_F(NormChecks, NamesTheFaultInPolyNorm) {
  check = [this] { checked(poly, out); };
  poly.mul = tensor({4, 1});
  expect_refusal("mul has shape [4, 1], but must have x's, [4, 8]");
  poly.experts.reset();
  expect_refusal("weight has shape [5, 3], but must be [3]");
  poly.weight = tensor({3});
  expect_refusal("weight has shape [3], but must be [experts, 3]");
  poly.weight = tensor({5, 4});
  expect_refusal("weight has shape [5, 4], but must be [5, 3]");
  poly.bias = tensor({1});
  expect_refusal("bias has shape [1], but must have 5 elements");
  poly.bias.dtype = kFloat32;
  expect_refusal("bias has dtype float32, but must be bfloat16");
  poly.scores = tensor({4, 2}, kFloat32);
  expect_refusal("scores has shape [4, 2], but must have 4 elements");
  poly.scores->dtype = kBFloat16;
  expect_refusal("scores has dtype bfloat16, but must be float32");
  poly.clamp = 0;
  expect_refusal("clamp is 0, but must be positive");
  poly.clamp = NAN;
  expect_refusal("clamp is nan");
}

TEST_F(NormChecks, NamesTheFaultInTheRouting) {
  check = [this] { checked(poly, out); };
  poly.experts->offsets.reset();
  expect_refusal("exactly one of offsets and ids must be given");
  poly.experts->ids = tensor({4}, kInt32);
  expect_refusal("exactly one of offsets and ids must be given");
  poly.experts->expert_map = tensor({4}, kInt32);
  expect_refusal("expert_map translates ids, so it cannot go with offsets");
  poly.experts->offsets->dtype = kFloat32;
  expect_refusal("offsets has dtype float32, but must be int32 or int64");
  poly.experts->offsets = tensor({1, 2}, kInt32);
  expect_refusal("offsets has shape [1, 2], but must have one axis");
  poly.experts->offsets = tensor({2}, kInt32, {2});
  expect_refusal("offsets must be contiguous");
  poly.experts->first_expert = 4;
  expect_refusal("offsets has 2 groups from expert 4 on, but weight has 5 experts");
  poly.experts->first_expert = -1;
  expect_refusal("offsets has 2 groups from expert -1 on");
  use_ids();
  poly.experts->first_expert = 1;
  expect_refusal("first_expert is 1, but goes with offsets only");
  use_ids();
  poly.experts->ids = tensor({2}, kInt32);
  expect_refusal("ids has shape [2], but must have 4 elements");
  use_ids();
  poly.experts->expert_map->device = kGpu;
  expect_refusal("expert_map is on cuda:1, but must be on x's device, cpu");
}

TEST_F(NormChecks, NamesTheFaultInPolyNormsGradients) {
  check = [this] { checked(poly, poly_gradients); };
  use_ids();
  expect_refusal<Unsupported>("PolyNorm over ids is for serving and has no gradient");
  poly_gradients.d_mul.reset();
  expect_refusal("d_mul must be given if mul is, and only then");
  poly.mul.reset();
  expect_refusal("d_mul must be given if mul is, and only then");
  poly_gradients.d_bias.reset();
  expect_refusal("d_weight and d_bias must both be given, or neither");
  poly_gradients.d_weight = tensor({3});
  expect_refusal("d_weight has shape [3], but must be [5, 3]");
  poly_gradients.d_bias = tensor({5});
  expect_refusal("d_bias has shape [5], but must be [5, 1]");
  poly.scores.reset();
  expect_refusal("d_scores is given, but there are no scores");
  poly_gradients.d_scores->dtype = kFloat64;
  expect_refusal("d_scores has dtype float64, but must be float32");
}

TEST_F(NormChecks, ParameterGradientsNeedAWorkspace) {
  const auto lacks = [](const char* message) {
    return testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr(message));
  };
  const Workspace small = {memory.data(), 16};
  const Workspace misaligned = {memory.data() + 4, 1 << 20};
  EXPECT_THAT([&] { rms_norm_backward(rms, rms_gradients, small, nullptr); },
              lacks("workspace has 16 bytes, but this call needs 32"));
  EXPECT_THAT([&] { poly_norm_backward(poly, poly_gradients, misaligned, nullptr); },
              lacks("must be memory aligned to 16 bytes"));
}

TEST_F(NormChecks, MergesTheAxesThatAllTensorsStepThroughEvenly) {
  const Sizes sizes = {2, 3, 1, 2, 3, 2, 8};
  const auto inner_axes = [&](const Sizes& strides) {
    return checked({tensor(sizes, kBFloat16, strides)}, std::nullopt, tensor(sizes)).params.axes.count;
  };
  EXPECT_EQ(inner_axes({360, 120, 7, 60, 20, 10, 1}), 0);
  EXPECT_EQ(inner_axes({0, 0, 7, 0, 0, 0, 1}), 0);
  EXPECT_EQ(inner_axes({363, 121, 7, 60, 20, 10, 1}), 1);
  EXPECT_EQ(inner_axes({900, 200, 7, 63, 21, 10, 1}), 3);
  EXPECT_THAT([&] { inner_axes({900, 200, 7, 64, 21, 10, 1}); },
              testing::ThrowsMessage<Unsupported>(testing::HasSubstr("more than 4 leading axes")));
}

// Mostly as a contiguous tensor has them, so that some axes merge.
Sizes random_strides(const Sizes& sizes, bool may_broadcast, std::mt19937& random) {
  Sizes strides(sizes.size(), 1);
  for (auto axis = std::ssize(sizes) - 2; axis >= 0; --axis) {
    const int64_t even = strides[axis + 1] * sizes[axis + 1];
    const Sizes uneven = {even + 3, -7, may_broadcast ? 0 : 5, (int64_t{1} << 33) + 1};
    strides[axis] = random() % 4 > 0 ? even : uneven[random() % uneven.size()];
    if (strides[axis] == 0 && !may_broadcast) strides[axis] = 1;
  }
  return strides;
}

int64_t byte_of_row(const Tensor& tensor, int64_t row) {
  int64_t element = 0;
  for (int axis = tensor.ndim - 2; axis >= 0; --axis) {
    element += row % tensor.shape[axis] * tensor.strides[axis];
    row /= tensor.shape[axis];
  }
  return element * tensor.dtype.bits / 8;
}

TEST_F(NormChecks, FindsEveryRowWhereTheStridesPutIt) {
  std::mt19937 random(5);  // NOLINT(bugprone-random-generator-seed): failures must repeat
  for (int trial = 0; trial < 3000; ++trial) {
    Sizes sizes(1 + trial % 5);
    for (int64_t& size : sizes) size = std::uniform_int_distribution(1, 4)(random);
    const DLDataType type = trial % 2 == 0 ? kFloat16 : kFloat64;
    const auto any = [&](bool input) { return tensor(sizes, type, random_strides(sizes, input, random)); };
    const Tensor x = any(true);
    const RmsNormGradients gradients = {any(true), any(true), any(false)};
    const Params params = checked({x}, gradients).params;

    ASSERT_EQ(int64_t{params.rows} * sizes.back(), runtime::element_count(x));
    for (const auto& [found, given] : {std::pair(params.x, x),
                                       {params.d_out, gradients.d_out},
                                       {params.partner, *gradients.d_sum},
                                       {params.result, gradients.d_x}}) {
      for (int row = 0; row < params.rows; ++row)
        ASSERT_EQ(found.row(params.axes, row) - memory.data(), byte_of_row(given, row)) << "trial " << trial;
    }
  }
}

}  // namespace
}  // namespace tilesieve::norm
