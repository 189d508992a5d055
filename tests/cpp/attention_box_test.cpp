// Runs a 2-D mask through the mask interface and through the CPU back end, with each instruction set.
#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <random>
#include <set>
#include <vector>

#include "attention/cpu/backward.h"
#include "attention/cpu/forward.h"
#include "attention_box_mask.h"

namespace tilesieve::testing {
namespace {

namespace cpu = attention::cpu;

constexpr Image kImage = {.y = {.length = 21, .window = 11}, .x = {.length = 27, .window = 15}};
constexpr int kTokens = kImage.y.length * kImage.x.length;
constexpr int kHeads = 2;  // over one KV head
constexpr int kHeadSize = 12;
constexpr int kValueSize = 35;
constexpr double kScale = 0.4;
constexpr double kSoftcap = 6;

// The definition, stated apart from the mask type: a window lies around the nearest centre at which it fits.
bool sees(int query, int key) {
  const auto on_axis = [](Axis axis, int from, int to) {
    const int radius = axis.window / 2;
    return std::abs(std::clamp(from, radius, axis.length - 1 - radius) - to) <= radius;
  };
  const int width = kImage.x.length;
  return on_axis(kImage.y, query / width, key / width) && on_axis(kImage.x, query % width, key % width);
}

std::set<int> tiles_in(const TileBox& list) {
  std::set<int> tiles;
  cpu::for_each_tile(list, [&](int tile) { tiles.insert(tile); });
  return tiles;
}

void expect_pairs_as_defined(const BoxMask& mask, int query_tile, int key_tile) {
  const Cover cover = mask.cover(query_tile, key_tile);
  for (int key_slot = 0; key_slot < BoxMask::kKeyTile; ++key_slot) {
    const int key = mask.keys().token(key_tile, key_slot);
    for (int slot = 0; slot < BoxMask::kQueryTile; ++slot) {
      const int query = mask.queries().token(query_tile, slot);
      if (query < 0) continue;
      const bool visible =
          cover == Cover::kPartial
              ? (mask.hidden_queries(mask.key(key_tile, key_slot), query_tile, slot) & 1) == 0
              : cover == Cover::kFull;
      ASSERT_EQ(visible, key >= 0 && sees(query, key)) << "query " << query << ", key " << key;
    }
  }
}

TEST(AttentionBoxMask, KeepsTheInterfacesPromises) {
  const BoxMask mask(kImage, 0, 0);
  std::set<Cover> covers;
  for (int query_tile = 0; query_tile < mask.queries().count(); ++query_tile) {
    for (int key_tile = 0; key_tile < mask.keys().count(); ++key_tile) {
      expect_pairs_as_defined(mask, query_tile, key_tile);
      covers.insert(mask.cover(query_tile, key_tile));
      if (mask.cover(query_tile, key_tile) == Cover::kHidden) continue;
      EXPECT_TRUE(tiles_in(mask.key_tiles(query_tile)).contains(key_tile));
      EXPECT_TRUE(tiles_in(mask.query_tiles(key_tile)).contains(query_tile));
    }
  }
  EXPECT_EQ(covers, (std::set{Cover::kHidden, Cover::kPartial, Cover::kFull}));
}

// [tokens, heads, channels]
template <class T>
struct Array {
  int heads;
  int channels;
  std::vector<T> values;

  Array(int heads, int channels, T value)
      : heads(heads), channels(channels), values(std::size_t{kTokens} * heads * channels, value) {}

  T& operator()(int token, int head, int channel) {
    return values[(token * heads + head) * channels + channel];
  }
  attention::Operand operand() { return {values.data(), 0, std::int64_t{heads} * channels, channels, 1}; }
  attention::RowOperand rows() { return {values.data(), 0, 1, heads}; }
};

// The same numbers in either type.
template <class T>
struct Inputs {
  Array<T> q{kHeads, kHeadSize, 0};
  Array<T> k{1, kHeadSize, 0};
  Array<T> v{1, kValueSize, 0};
  Array<T> d_out{kHeads, kValueSize, 0};

  Inputs() {
    std::mt19937 random(kTokens);  // NOLINT(*-msc32-c,*-msc51-cpp,*-random-generator-seed)
    std::normal_distribution<float> normal;
    for (Array<T>* array : {&q, &k, &v, &d_out})
      std::ranges::generate(array->values, [&] { return normal(random); });
  }
};

template <class T>
struct Outputs {
  T fill;
  Array<T> out{kHeads, kValueSize, fill};
  Array<T> lse{kHeads, 1, fill};
  Array<T> d_q{kHeads, kHeadSize, fill};
  Array<T> d_k{1, kHeadSize, fill};
  Array<T> d_v{1, kValueSize, fill};

  std::map<std::string, std::vector<T>> by_name() const {
    return {{"out", out.values},
            {"lse", lse.values},
            {"d_q", d_q.values},
            {"d_k", d_k.values},
            {"d_v", d_v.values}};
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
  for (int key = 0; key < kTokens; ++key) {
    if (!sees(query, key)) continue;
    scores[key] = kSoftcap * std::tanh(kScale * dot(q, &in.k(key, 0, 0), kHeadSize) / kSoftcap);
    sum += std::exp(scores[key]);
  }
  result.lse(query, head, 0) = std::log(sum);
  for (const auto& [key, score] : scores)
    add_scaled(out, std::exp(score) / sum, &in.v(key, 0, 0), kValueSize);

  for (const auto& [key, score] : scores) {
    const double probability = std::exp(score) / sum;
    const double d_score =
        probability * (dot(d_out, &in.v(key, 0, 0), kValueSize) - dot(d_out, out, kValueSize));
    const double d_dot = kScale * (1 - std::pow(score / kSoftcap, 2)) * d_score;
    add_scaled(&result.d_q(query, head, 0), d_dot, &in.k(key, 0, 0), kHeadSize);
    add_scaled(&result.d_k(key, 0, 0), d_dot, q, kHeadSize);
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
      .softcap = kSoftcap,
      .q = in.q.operand(),
      .k = in.k.operand(),
      .v = in.v.operand()};
  const attention::Results results = {result.out.operand(), result.lse.rows()};
  const attention::Gradients gradients = {.d_out = in.d_out.operand(),
                                          .d_q = result.d_q.operand(),
                                          .d_k = result.d_k.operand(),
                                          .d_v = result.d_v.operand()};
  const auto run = [](const auto& pass, const auto&... operands) {
    std::vector<std::byte> poisoned(pass.workspace_bytes(), std::byte{0xff});
    pass.run(operands..., {poisoned.data(), poisoned.size()});
  };

  const int usual_workers = runtime::worker_count();
  runtime::set_worker_count(workers);
  run(cpu::Forward<T, BoxMask>({problem, kernels}, kImage), results);
  run(cpu::Backward<T, BoxMask>({problem, kernels}, kImage), results, gradients);
  runtime::set_worker_count(usual_workers);
  return result;
}

template <class T>
class AttentionOverBoxes : public ::testing::Test {};
using ArithmeticTypes = ::testing::Types<float, double>;
TYPED_TEST_SUITE(AttentionOverBoxes, ArithmeticTypes);

TYPED_TEST(AttentionOverBoxes, MatchesTheNaiveSums) {
  const double tolerance = 64 * std::numeric_limits<TypeParam>::epsilon();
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
TYPED_TEST(AttentionOverBoxes, GivesTheSameBitsWithMoreWorkers) {
  for (const auto& kernels : cpu::supported_kernels<TypeParam>()) {
    EXPECT_TRUE(tiled_attention(kernels, 1).by_name() == tiled_attention(kernels, 3).by_name())
        << kernels.instruction_set;
  }
}

}  // namespace
}  // namespace tilesieve::testing
