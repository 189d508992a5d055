// When Blackwell's FP4 kernels are chosen, and that the driver accepts their launches.
#include <fstream>

#include "fake_gpu.h"
#include "moe/native.h"
#include "moe_fixtures.h"

namespace tilesieve::moe::fixtures {
namespace {

using fake_cuda::kB200;
using fake_cuda::kHopper;
using fake_cuda::kRtx5080;
using fake_cuda::kRtx5090;
using runtime::device;
using runtime::NativeFp4;
using testing::HasSubstr;

class MoeNative : public FakeGpu {
 protected:
  MoeNative() { restore_switches(); }
  ~MoeNative() override { restore_switches(); }

  static void restore_switches() {
    runtime::set_native_fp4_use(NativeFp4::kTested);
    runtime::set_warp_level_forced(false);
  }

  static bool is_chosen(int ordinal) {
    return best_weight_order({kDLCUDA, ordinal}) == WeightOrder::kNativeFp4;
  }

  static LayerCase native_layer(int tokens) {
    LayerCase layer(tokens);
    layer.gate_up.repack(WeightOrder::kNativeFp4);
    layer.down.repack(WeightOrder::kNativeFp4);
    return layer;
  }

  // The sources of all that a call launches.
  static std::vector<std::string> kernels(LayerCase layer, int ordinal) {
    std::vector<fake_cuda::Launch>& launches = fake_cuda::state().launches;
    launches.clear();
    layer.run(layer.experts({kDLCUDA, ordinal}), layer.tokens({kDLCUDA, ordinal}));
    std::vector<std::string> cubins(launches.size());
    std::ranges::transform(launches, cubins.begin(), &fake_cuda::Launch::cubin);
    return cubins;
  }

  // Those of the two tiled products.
  static std::vector<std::string> products(LayerCase layer, int ordinal) {
    const std::vector<std::string> all = kernels(std::move(layer), ordinal);
    return {all.at(all.size() - 3), all.at(all.size() - 2)};
  }
};

TEST_F(MoeNative, OneWarningSaysHowToEnableIt) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // a new process, which has not warned yet
  const auto ask_twice = [&] {
    const bool chosen = is_chosen(kB200) || is_chosen(kRtx5090);
    std::filesystem::remove_all(folder);
    std::_Exit(chosen ? 1 : 0);
  };
  EXPECT_EXIT(
      ask_twice(), testing::ExitedWithCode(0),
      "^tilesieve: warning: [^\n]*Fake B200[^\n]*tilesieve selftest[^\n]*TILESIEVE_NATIVE_FP4=1[^\n]*\n$");
}

TEST_F(MoeNative, ARecordHoldsForOneKindOfGpuUntilAFailure) {
  native::record(device(kRtx5090), true);
  EXPECT_TRUE(is_chosen(kRtx5090));
  EXPECT_FALSE(native::has_passed(device(kRtx5080)));
  EXPECT_FALSE(native::has_passed(device(kB200)));
  native::record(device(kRtx5090), false);
  EXPECT_FALSE(native::has_passed(device(kRtx5090)));
}

TEST_F(MoeNative, ARecordLapsesWithTheKernelsOrTheCompilerButNotWithDebugging) {
  native::record(device(kB200), true);
  runtime::set_debug_enabled(true);
  EXPECT_TRUE(native::has_passed(device(kB200)));

  std::filesystem::create_directory(tools.kernels / "moe");
  for (const char* header : {"sm100_product.cuh", "gather.cuh", "pack.cuh"}) {
    native::record(device(kB200), true);
    std::ofstream(tools.kernels / "moe" / header) << "// changed\n";
    EXPECT_FALSE(native::has_passed(device(kB200))) << header;
  }
  native::record(device(kB200), true);
  fake_cuda::state().nvrtc_major = 12;
  fake_cuda::state().nvrtc_minor = 8;
  EXPECT_FALSE(native::has_passed(device(kB200)));
}

TEST_F(MoeNative, TheSwitchesOutrankTheRecord) {
  native::record(device(kB200), true);
  runtime::set_native_fp4_use(NativeFp4::kOff);
  EXPECT_FALSE(is_chosen(kB200));
  runtime::set_native_fp4_use(NativeFp4::kForced);
  EXPECT_TRUE(is_chosen(kRtx5080));
  EXPECT_FALSE(is_chosen(kHopper));
  runtime::set_native_fp4_use(NativeFp4::kEmulated);
  EXPECT_TRUE(is_chosen(kHopper));
  EXPECT_EQ(best_weight_order({kDLCPU, 0}), WeightOrder::kGeneral);
  runtime::set_warp_level_forced(true);
  EXPECT_FALSE(is_chosen(kB200));
}

TEST_F(MoeNative, RecordingNamesWhatIsInTheWay) {
  EXPECT_THAT([] { native::record(device(kHopper), true); },
              throws<Unsupported>("Fake H100", "no sparse FP4"));
  std::ofstream(cache) << "a file";
  EXPECT_THAT([] { native::record(device(kB200), true); },
              throws<std::runtime_error>(cache.string(), "TILESIEVE_CACHE_DIR"));
}

TEST_F(MoeNative, TheOrderOfTheWeightsPicksTheKernelsAtEveryWidth) {
  using testing::Each;
  for (const int tokens : {1, 100, 9000}) {
    EXPECT_THAT(products(native_layer(tokens), kB200), Each(HasSubstr("sm100_product")));
    EXPECT_THAT(products(native_layer(tokens), kRtx5090), Each(HasSubstr("sm120_product")));
  }
  for (const int tokens : {5, 100, 9000})  // fewer are taken route by route
    EXPECT_THAT(products(LayerCase(tokens), kB200), Each(HasSubstr("sm80_product")));
  EXPECT_THAT(kernels(LayerCase(1), kB200), testing::ElementsAre(HasSubstr("direct"), HasSubstr("direct")));
  runtime::set_native_fp4_use(NativeFp4::kEmulated);
  EXPECT_THAT(products(native_layer(100), kHopper), Each(HasSubstr("sm120_product")));
}

TEST_F(MoeNative, WeightsThatNoKernelCouldReadAreRefused) {
  LayerCase layer = native_layer(4);
  EXPECT_THAT([&] { layer.run(layer.experts(), layer.tokens()); },
              throws<Unsupported>("Blackwell", "cpu", "pack them again"));
  EXPECT_THAT([&] { products(layer, kHopper); }, throws<Unsupported>("Blackwell", "cuda:0"));

  const DLDevice gpu = {kDLCUDA, kB200};
  Experts experts = layer.experts(gpu);
  experts.quantized.reset();
  EXPECT_THAT([&] { layer.run(experts, layer.tokens(gpu)); },
              throws<InvalidArgument>("quantised activations"));
  layer.down.repack(WeightOrder::kGeneral);
  EXPECT_THAT([&] { products(layer, kB200); }, throws<InvalidArgument>("the same order"));
}

}  // namespace
}  // namespace tilesieve::moe::fixtures
