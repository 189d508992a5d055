// Runs a neighborhood through the CPU back end's passes, with each instruction set.
#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <numeric>

#include "attention/cpu/backward.h"
#include "attention/cpu/forward.h"
#include "neighborhood_fixtures.h"

namespace tilesieve::testing {
namespace {

namespace cpu = attention::cpu;
using attention::Placement;

using Mask = NeighborhoodMask<64, 32>;

constexpr int kTokens = 27 * 21;
constexpr int kExtraKeys = 37;
constexpr int kKeys = kTokens + kExtraKeys;
constexpr int kHeads = 2;  // over one KV head
constexpr int kHeadSize = 12;
constexpr int kValueSize = 35;
constexpr double kScale = 0.4;
constexpr Neighborhood kGrid = {.axes = {{27, 15, 2}, {21, 7, 1, 2}}, .extra_keys = kExtraKeys};

// [tokens, heads, channels]
template <class T>
struct Array {
  int heads;
  int channels;
  std::vector<T> values;

  Array(std::size_t tokens, int heads, int channels, T value)
      : heads(heads), channels(channels), values(tokens * heads * channels, value) {}

  T& operator()(int token, int head, int channel) {
    return values[(token * heads + head) * channels + channel];
  }
  attention::Operand operand(int first = 0) {
    return {&(*this)(first, 0, 0), 0, std::int64_t{heads} * channels, channels, 1};
  }
  attention::RowOperand rows() { return {values.data(), 0, 1, heads}; }
};

// The same numbers in either type.
template <class T>
struct Inputs {
  Array<T> q{kTokens, kHeads, kHeadSize, 0};
  Array<T> k{kKeys, 1, kHeadSize, 0};
  Array<T> v{kKeys, 1, kValueSize, 0};
  Array<T> d_out{kTokens, kHeads, kValueSize, 0};
  Array<T> bias{1, kHeads, kGrid.offsets(), 0};

  Inputs() {
    std::mt19937 random(kTokens);  // NOLINT(*-msc32-c,*-msc51-cpp,*-random-generator-seed)
    std::normal_distribution<float> normal;
    for (Array<T>* array : {&q, &k, &v, &d_out, &bias})
      std::ranges::generate(array->values, [&] { return normal(random); });
  }
};

template <class T>
struct Outputs {
  T fill;
  Array<T> out{kTokens, kHeads, kValueSize, fill};
  Array<T> lse{kTokens, kHeads, 1, fill};
  Array<T> d_q{kTokens, kHeads, kHeadSize, fill};
  Array<T> d_k{kKeys, 1, kHeadSize, fill};
  Array<T> d_v{kKeys, 1, kValueSize, fill};
  Array<T> d_bias{1, kHeads, kGrid.offsets(), fill};

  std::map<std::string, std::vector<T>> by_name() const {
    return {{"out", out.values}, {"lse", lse.values}, {"d_q", d_q.values},
            {"d_k", d_k.values}, {"d_v", d_v.values}, {"d_bias", d_bias.values}};
  }
};

double dot(const double* a, const double* b, int count) { return std::inner_product(a, a + count, b, 0.0); }

void add_scaled(double* sum, double factor, const double* values, int count) {
  for (int i = 0; i < count; ++i) sum[i] += factor * values[i];
}

void add_naive_row(Inputs<double>& in, Outputs<double>& result, int query, int head) {
  const double* q = &in.q(query, head, 0);
  const double* d_out = &in.d_out(query, head, 0);
  double* out = &result.out(query, head, 0);

  std::map<int, double> scores;
  double sum = 0;
  for (int key = 0; key < kKeys; ++key) {
    if (!in_window(kGrid, query, key)) continue;
    scores[key] = kScale * dot(q, &in.k(key, 0, 0), kHeadSize);
    if (key < kTokens) scores[key] += in.bias(0, head, bias_entry(kGrid, query, key));
    sum += std::exp(scores[key]);
  }
  result.lse(query, head, 0) = std::log(sum);
  for (const auto& [key, score] : scores)
    add_scaled(out, std::exp(score) / sum, &in.v(key, 0, 0), kValueSize);

  for (const auto& [key, score] : scores) {
    const double probability = std::exp(score) / sum;
    const double d_score =
        probability * (dot(d_out, &in.v(key, 0, 0), kValueSize) - dot(d_out, out, kValueSize));
    if (key < kTokens) result.d_bias(0, head, bias_entry(kGrid, query, key)) += d_score;
    add_scaled(&result.d_q(query, head, 0), kScale * d_score, &in.k(key, 0, 0), kHeadSize);
    add_scaled(&result.d_k(key, 0, 0), kScale * d_score, q, kHeadSize);
    add_scaled(&result.d_v(key, 0, 0), probability, d_out, kValueSize);
  }
}

Outputs<double> naive_attention() {
  Inputs<double> inputs;
  Outputs<double> result{.fill = 0};
  for (int query = 0; query < kTokens; ++query) {
    for (int head = 0; head < kHeads; ++head) add_naive_row(inputs, result, query, head);
  }
  return result;
}

template <class T>
Outputs<T> tiled_attention(const cpu::Kernels<T>& kernels, int workers) {
  Inputs<T> in;
  Outputs<T> result{.fill = std::numeric_limits<T>::quiet_NaN()};
  const attention::Problem problem = {
      .device = {kDLCPU, 0},
      .element = std::is_same_v<T, float> ? ElementType::kFloat32 : ElementType::kFloat64,
      .batch = 1,
      .query_length = kTokens,
      .key_length = kTokens,
      .heads = kHeads,
      .kv_heads = 1,
      .head_size = kHeadSize,
      .value_size = kValueSize,
      .scale = kScale,
      .q = in.q.operand(),
      .k = in.k.operand(),
      .v = in.v.operand(),
      .neighborhood = kGrid,
      .extra_k = in.k.operand(kTokens),
      .extra_v = in.v.operand(kTokens),
      .bias = in.bias.values.data()};
  const attention::Results results = {result.out.operand(), result.lse.rows()};
  const attention::Gradients gradients = {.d_out = in.d_out.operand(),
                                          .d_q = result.d_q.operand(),
                                          .d_k = result.d_k.operand(),
                                          .d_v = result.d_v.operand(),
                                          .d_extra_k = result.d_k.operand(kTokens),
                                          .d_extra_v = result.d_v.operand(kTokens),
                                          .d_bias = result.d_bias.values.data()};
  const auto run = [](const auto& pass, const auto&... operands) {
    std::vector<std::byte> poisoned(pass.workspace_bytes(), std::byte{0xff});
    pass.run(operands..., {poisoned.data(), poisoned.size()});
  };
  const auto plan = [](Placement keys) { return plan_boxes(kGrid, Mask::kQueryTile, Mask::kKeyTile, keys); };

  const int usual_workers = runtime::worker_count();
  runtime::set_worker_count(workers);
  run(cpu::Forward<T, Mask>({problem, kernels}, plan(Placement::kFloating)), results);
  run(cpu::Backward<T, Mask>({problem, kernels}, plan(Placement::kFixed)), results, gradients);
  runtime::set_worker_count(usual_workers);
  return result;
}

template <class T>
class NeighborhoodOnCpu : public ::testing::Test {};
using ArithmeticTypes = ::testing::Types<float, double>;
TYPED_TEST_SUITE(NeighborhoodOnCpu, ArithmeticTypes);

TYPED_TEST(NeighborhoodOnCpu, MatchesTheNaiveSums) {
  const double tolerance = 128 * std::numeric_limits<TypeParam>::epsilon();
  const auto expected = naive_attention().by_name();
  for (const auto& kernels : cpu::supported_kernels<TypeParam>()) {
    for (const auto& [name, values] : tiled_attention(kernels, 1).by_name()) {
      for (std::size_t i = 0; i < values.size(); ++i) {
        const double exact = expected.at(name)[i];
        ASSERT_NEAR(values[i], exact, tolerance * (1 + std::abs(exact)))
            << name << "[" << i << "] with " << kernels.instruction_set;
      }
    }
  }
}

// With one KV head, one worker takes one sweep backward, and three take two.
TYPED_TEST(NeighborhoodOnCpu, GivesTheSameBitsWithMoreWorkers) {
  for (const auto& kernels : cpu::supported_kernels<TypeParam>()) {
    EXPECT_TRUE(tiled_attention(kernels, 1).by_name() == tiled_attention(kernels, 3).by_name())
        << kernels.instruction_set;
  }
}

}  // namespace
}  // namespace tilesieve::testing
