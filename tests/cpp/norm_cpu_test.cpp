// What the Python tests cannot see of the CPU back end: they run only the fastest instruction set.
#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

#include "norm/cpu.h"
#include "norm/cpu/kernels.h"
#include "norm/cpu/nearest_float16.h"
#include "runtime/tensor.h"

namespace tilesieve::norm::cpu {
namespace {

constexpr int kRows = 3;
constexpr int kWidth = 1024 + 32 + 16 + 5;  // a block, then whole and partial vectors
constexpr int kElements = kRows * kWidth;

// Floats, held as any element type.
class Values {
 public:
  Values(ElementType type, const std::vector<float>& values, const Kernels& kernels)
      : type_(type), kernels_(kernels), singles_(values), doubles_(values.begin(), values.end()) {
    if (is_narrow(type)) kernels.narrow(type, values.data(), std::ssize(values), doubles_.data());
  }

  void* data() {
    return type_ == ElementType::kFloat32 ? static_cast<void*>(singles_.data()) : doubles_.data();
  }
  RowTensor rows() { return {static_cast<char*>(data()), int64_t{kWidth} * runtime::element_bytes(type_)}; }

  void append_to(std::vector<float>& all) {
    if (is_narrow(type_)) kernels_.widen(type_, doubles_.data(), std::ssize(singles_), singles_.data());
    if (type_ == ElementType::kFloat64) singles_.assign(doubles_.begin(), doubles_.end());
    all.insert(all.end(), singles_.begin(), singles_.end());
  }

 private:
  ElementType type_;
  const Kernels& kernels_;
  std::vector<float> singles_;
  std::vector<double> doubles_;  // also the room for 16-bit values
};

// Everything that `op` may write, end to end.
std::vector<float> results(const Operator& op, const Kernels& kernels) {
  std::mt19937 random(5);  // NOLINT(bugprone-random-generator-seed): each instruction set gets the same
  const auto values = [&] {
    std::vector<float> numbers(kElements);
    for (float& number : numbers) number = std::uniform_real_distribution(-2.0F, 2.0F)(random);
    return Values(op.element, numbers, kernels);
  };
  Values inputs[] = {values(), values(), values(), values(), values()};
  Values outputs[] = {values(), values(), values(), values()};
  Problem problem = {.device = {kDLCPU, 0},
                     .op = op,
                     .params = {.rows = kRows,
                                .width = kWidth,
                                .x = inputs[0].rows(),
                                .partner = inputs[1].rows(),
                                .d_out = inputs[2].rows(),
                                .result = outputs[0].rows(),
                                .partner_result = outputs[1].rows(),
                                .weight = inputs[3].data(),
                                .bias = inputs[4].data(),
                                .eps = 1e-6,
                                .clamp = 1.5,
                                .inverse_width = 1.0 / kWidth}};
  if (op.learns || op.pass == Pass::kPolyBackward) {
    problem.d_weight = outputs[2].data();
    problem.d_bias = outputs[3].data();
  }
  std::vector<char> workspace(workspace_bytes(op.pass, {problem.device, op.element, kRows, kWidth}));
  run(problem, {workspace.data(), workspace.size()}, kernels);

  std::vector<float> all;
  for (Values& output : outputs) output.append_to(all);
  return all;
}

void expect_agreement(const Operator& op) {
  const float narrow_step = op.element == ElementType::kBFloat16 ? 0x1p-7F : 0x1p-10F;
  const float tolerance = is_narrow(op.element) ? narrow_step : 1e-5F;
  const std::vector<float> expected = results(op, supported_kernels().front());
  for (const Kernels& kernels : supported_kernels().subspan(1)) {
    const std::vector<float> found = results(op, kernels);
    for (std::size_t i = 0; i < found.size(); ++i) {
      ASSERT_NEAR(found[i], expected[i], tolerance * std::abs(expected[i]) + 1e-4F)
          << kernels.instruction_set << ", pass " << static_cast<int>(op.pass) << ", " << op.element
          << ", at " << i;
    }
  }
}

TEST(NormCpu, EveryInstructionSetAgrees) {
  if (supported_kernels().size() == 1) GTEST_SKIP() << "this processor has only one";
  using enum ElementType;
  for (const ElementType type : {kFloat16, kBFloat16, kFloat32, kFloat64}) {
    for (const bool partnered : {false, true}) {
      expect_agreement({Pass::kRmsForward, type, type, partnered});
      for (const bool option : {false, true}) {
        expect_agreement({Pass::kRmsBackward, type, type, partnered, false, option});
        expect_agreement({Pass::kPolyForward, type, type, partnered, option});
        expect_agreement({Pass::kPolyBackward, type, type, partnered, option});
      }
    }
  }
}

TEST(NormCpu, NearestFloat16IsTheConversionThereAndBack) {
  constexpr int64_t kTies = 1 << 12;  // every value that float16 holds or ties on is a multiple, in its bits
  for (int64_t tie = 0; tie < int64_t{1} << 32; tie += kTies) {
    for (const int64_t bits : {tie - 1, tie, tie + 1}) {
      const auto value = std::bit_cast<float>(static_cast<uint32_t>(bits));
      const auto found = static_cast<float>(NearestFloat16(value));
      const auto expected = static_cast<float>(runtime::Float16(value));
      ASSERT_TRUE(std::isnan(expected) ? std::isnan(found) : found == expected)
          << value << " became " << found;
    }
  }
}

}  // namespace
}  // namespace tilesieve::norm::cpu
