// What the layer refuses, and how it says so.
#include <functional>

#include "fake_gpu.h"
#include "moe_fixtures.h"
#include "runtime/host_tensor.h"

namespace tilesieve::moe::fixtures {
namespace {

constexpr DLDevice kGpu = {kDLCUDA, fake_cuda::kHopper};

class MoeChecks : public FakeGpu {
 protected:
  LayerCase layer{5};
  Experts experts = layer.experts();
  RoutedTokens tokens = layer.tokens();
  std::function<void()> run = [this] { layer.run(experts, tokens); };

  // Of the arguments as they are now, which it then mends.
  void expect_refusal(const char* message) {
    EXPECT_THAT(run, throws<InvalidArgument>(message));
    EXPECT_THAT(layer.out.values, testing::Each(0xffff));
    experts = layer.experts();
    tokens = layer.tokens();
  }
};

TEST_F(MoeChecks, NamesTheFaultInTheExperts) {
  experts.gate_up.rows = 256;
  expect_refusal("gate_up is [256, 288] and down is [288, 160], but they must be [2 * inner, hidden]");
  experts.down.codes = experts.down.positions;
  expect_refusal("down.codes has shape [3, 512, 16], but must be [3, 512, 64]");
  experts.gate_up.scales.device = kGpu;
  expect_refusal("gate_up.scales is on cuda:0, but must be on cpu");
  experts.up_alphas.dtype = kBFloat16;
  expect_refusal("up_alphas has dtype bfloat16, but must be float32");
  int64_t broadcast = 0;
  experts.quantized->inner.strides = &broadcast;
  expect_refusal("inner_scales must be contiguous");
  experts.activation = {GatedActivation::Kind::kSitu, 0};
  expect_refusal("beta is 0, but must be positive");
  experts.activation = {GatedActivation::Kind::kSitu, 4, NAN};
  expect_refusal("linear_beta is nan");
  experts.first_expert = -1;
  expect_refusal("first_expert is -1");
  experts.total_experts = 4;
  expect_refusal("total_experts is 4, but must be from 5");
}

TEST_F(MoeChecks, NamesTheFaultInTheTokens) {
  std::array<int64_t, 2> shape = {4, 3};
  tokens.x.dtype = kFloat32;
  expect_refusal("x has dtype float32, but must be bfloat16");
  tokens.x.shape = shape.data();
  expect_refusal("x has shape [4, 3], but must be [tokens, 288]");
  tokens.x.byte_offset = 1;
  expect_refusal("aligned to 2 bytes");
  tokens.ids.dtype = kUint8;
  expect_refusal("topk_ids has dtype uint8, but must be int32 or int64");
  tokens.ids.shape = shape.data();
  expect_refusal("topk_ids has shape [4, 3], but must be [5, top_k]");
  tokens.weights.shape = shape.data();
  expect_refusal("topk_weights has shape [4, 3], but must be [5, 3]");
  shape = {5, 1 << 29};
  tokens.ids.shape = shape.data();
  expect_refusal("at most 1073741824 routes");
  layer.out.shape[0] = 4;
  expect_refusal("out has shape [4, 288], but must be [5, 288]");
}

TEST_F(MoeChecks, RefusesAShortWorkspace) {
  std::vector<Byte> scratch(experts_workspace(experts, tokens) - 1);
  run = [&] {
    experts_forward(experts, tokens, layer.out.tensor(), {scratch.data(), scratch.size()}, nullptr);
  };
  expect_refusal("but this call needs");
}

TEST_F(MoeChecks, OnlyTheDebugSwitchReadsIds) {
  for (const int64_t id : {int64_t{-2}, int64_t{8}, int64_t{1} << 32}) {
    layer.ids.values[3 * 3 + 1] = id;
    const auto names_the_id = throws<InvalidArgument>("topk_ids[3, 1] is " + std::to_string(id), "0 to 7");
    runtime::set_debug_enabled(false);
    run();
    runtime::set_debug_enabled(true);
    EXPECT_THAT(run, names_the_id);
    EXPECT_THAT([&] { layer.run(layer.experts(kGpu), layer.tokens(kGpu)); }, names_the_id);
  }
  EXPECT_TRUE(fake_cuda::state().launches.empty());
  fake_cuda::state().capturing = true;
  EXPECT_FALSE(runtime::debug_can_read(kGpu, nullptr));
}

}  // namespace
}  // namespace tilesieve::moe::fixtures
