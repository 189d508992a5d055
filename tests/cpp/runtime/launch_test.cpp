#include <array>
#include <fstream>

#include "fake_gpu.h"
#include "runtime/check.h"
#include "runtime/kernel.h"
#include "runtime/tensor_map.h"

namespace tilesieve::runtime {
namespace {

using fake_cuda::kAmpere;
using fake_cuda::kHopper;
using fake_cuda::state;
using testing::ElementsAre;
using testing::HasSubstr;

using Gpu = FakeGpu;

struct Variant {
  int tile;

  auto operator<=>(const Variant&) const = default;
  KernelSpec spec() const { return {concat("test.", tile), concat("tile ", tile), "kernel"}; }
};

struct alignas(64) Params {
  int first;
};

CUcontext current_context() {
  CUcontext context = nullptr;
  cuCtxGetCurrent(&context);
  return context;
}

Kernel load(int ordinal = kHopper) { return {Variant{0}.spec(), device(ordinal)}; }

TEST_F(Gpu, DescribesADevice) {
  const Device& hopper = device(kHopper);
  EXPECT_EQ(hopper.name, "Fake H100");
  EXPECT_EQ(hopper.compute_capability, 90);
  EXPECT_EQ(hopper.sm_count, 132);
  EXPECT_EQ(hopper.l2_bytes, 50 << 20);
  EXPECT_EQ(hopper.max_shared_bytes, 232448);
  EXPECT_EQ(&hopper, &device(kHopper));
}

TEST_F(Gpu, RefusesAnOldOrAbsentDeviceByName) {
  EXPECT_THAT([] { device(fake_cuda::kTuring); }, throws<Unsupported>("cuda:2", "Fake T4", "sm_75", "sm_80"));
  EXPECT_THAT([] { device(7); }, throws<std::runtime_error>("cannot open cuda:7", "CUDA error 101"));
}

TEST_F(Gpu, GuardsNestAndRestore) {
  {
    const ContextGuard outer(device(kHopper));
    {
      const ContextGuard inner(device(kAmpere));
      EXPECT_EQ(current_context(), device(kAmpere).context);
    }
    EXPECT_EQ(current_context(), device(kHopper).context);
  }
  EXPECT_EQ(current_context(), nullptr);
}

TEST_F(Gpu, LoadsOneKernelForEachVariantDeviceAndDebugState) {
  const Kernel* kernel = &kernel_for(Variant{1}, device(kHopper));
  EXPECT_EQ(kernel, &kernel_for(Variant{1}, device(kHopper)));
  EXPECT_NE(kernel, &kernel_for(Variant{2}, device(kHopper)));
  EXPECT_NE(kernel, &kernel_for(Variant{1}, device(kAmpere)));
  set_debug_enabled(true);
  EXPECT_NE(kernel, &kernel_for(Variant{1}, device(kHopper)));
}

TEST_F(Gpu, LaunchesAsToldFromAThreadWithNoContext) {
  int stream = 0;
  const unsigned most_shared = device(kHopper).max_shared_bytes - fake_cuda::kStaticSharedBytes;
  load().launch({.grid = {4, 5, 6},
                 .threads = 384,
                 .shared_bytes = most_shared,
                 .cluster = 2,
                 .overlap_previous = true},
                &stream, Params{42});

  auto [cubin, context, config, attributes, first_word] = state().launches.at(0);
  EXPECT_THAT(cubin, HasSubstr("sm_90a"));
  EXPECT_EQ(context, device(kHopper).context);
  EXPECT_THAT((std::array{config.gridDimX, config.gridDimY, config.gridDimZ}), ElementsAre(4, 5, 6));
  EXPECT_THAT((std::array{config.blockDimX, config.blockDimY, config.blockDimZ}), ElementsAre(384, 1, 1));
  EXPECT_EQ(config.sharedMemBytes, most_shared);
  EXPECT_EQ(static_cast<void*>(config.hStream), &stream);
  EXPECT_EQ(first_word, 42);
  ASSERT_EQ(attributes.size(), 2);
  EXPECT_EQ(attributes[0].id, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
  EXPECT_EQ(attributes[0].value.clusterDim.x, 2);
  EXPECT_EQ(attributes[1].id, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
  EXPECT_EQ(current_context(), nullptr);
}

TEST_F(Gpu, DoesNotOverlapBeforeHopper) {
  load(kAmpere).launch({.threads = 32, .overlap_previous = true}, nullptr, Params{});
  EXPECT_TRUE(state().launches.at(0).attributes.empty());
}

TEST_F(Gpu, SkipsAnEmptyGrid) {
  load().launch({.grid = {3, 0}, .threads = 32}, nullptr, Params{});
  EXPECT_TRUE(state().launches.empty());
}

TEST_F(Gpu, DescribesALaunchThatFails) {
  EXPECT_THAT([] { load().launch({.threads = 32, .shared_bytes = 999999}, nullptr, Params{}); },
              throws<std::runtime_error>("cannot launch test.0", "999999 bytes"));
}

TEST_F(Gpu, LoadsDuringGraphCaptureAndRestoresTheMode) {
  state().capturing = true;
  load().launch({.threads = 32}, nullptr, Params{});
  EXPECT_EQ(state().launches.size(), 1);
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  cuThreadExchangeStreamCaptureMode(&mode);
  EXPECT_EQ(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
}

TEST_F(Gpu, NamesBothVersionsWhenTheDriverIsOlderThanNvrtc) {
  state().driver_version = 12080;
  EXPECT_THAT([] { load(); }, throws<std::runtime_error>("libnvrtc.so", "a driver for CUDA 12.8"));
}

TEST_F(Gpu, WarnsOnceOfAnUnusableCacheAndGoesOn) {
  std::ofstream(cache) << "a file";
  testing::internal::CaptureStderr();
  load().launch({.threads = 32}, nullptr, Params{});
  load(kAmpere);
  const std::string warnings = testing::internal::GetCapturedStderr();
  EXPECT_THAT(warnings, HasSubstr("cannot cache kernels in " + cache.string()));
  EXPECT_EQ(std::ranges::count(warnings, '\n'), 1);
  EXPECT_EQ(state().launches.size(), 1);
}

TEST_F(Gpu, ZeroesAndReadsBackUnlessCapturing) {
  const ContextGuard context(device(kHopper));
  std::array memory{1, 2, 3};
  std::array copy{9, 9, 9};
  zero_async(memory.data(), 2 * sizeof(int), nullptr);
  const auto read_back = [&] { copy_to_host(copy.data(), memory.data(), sizeof copy, nullptr); };
  read_back();
  EXPECT_THAT(copy, ElementsAre(0, 0, 3));
  state().capturing = true;
  EXPECT_THAT(read_back, throws<Unsupported>("TILESIEVE_DEBUG", "graph"));
}

TEST_F(Gpu, EncodesATensorMapOrDescribesIt) {
  const ContextGuard context(device(kHopper));
  alignas(16) const char base = 0;
  make_tensor_map(ElementType::kBFloat16, &base, {{128, 2, 64}, {1000, 2048, 176}, {8, 256, 1}});
  const fake_cuda::TensorMap map = state().tensor_maps.at(0);
  EXPECT_EQ(map.type, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16);
  EXPECT_EQ(map.base, static_cast<const void*>(&base));
  EXPECT_THAT(map.extents, ElementsAre(128, 1000, 8));
  EXPECT_THAT(map.strides, ElementsAre(2048, 256));
  EXPECT_THAT(map.box, ElementsAre(64, 176, 1));
  EXPECT_EQ(map.swizzle, CU_TENSOR_MAP_SWIZZLE_128B);
  EXPECT_THAT([&] { make_tensor_map(ElementType::kFloat32, &base, {{32, 4, 32}, {5, 132, 8}}); },
              throws<std::runtime_error>("float32", "(5, 132, 8)"));
}

}  // namespace
}  // namespace tilesieve::runtime
