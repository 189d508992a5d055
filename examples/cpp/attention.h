// Causal attention within packed documents, with grouped KV heads.
#pragma once

#include <tilesieve/attention.h>

#include "device.h"
#include "values.h"

namespace attention {

constexpr int kTokens = 300;
constexpr int kHeads = 4;
constexpr int kKvHeads = 2;
constexpr int kSize = 128;

struct Inputs {
  std::vector<std::int32_t> lengths = {150, 41, 109};
  std::vector<BFloat16> q = random_values(kTokens * kHeads * kSize);
  std::vector<BFloat16> k = random_values(kTokens * kKvHeads * kSize);
  std::vector<BFloat16> v = random_values(kTokens * kKvHeads * kSize);
};

// A mask is prepared once, and serves every layer.
inline tilesieve::Mask documents(Device& device, const std::vector<std::int32_t>& lengths) {
  namespace masks = tilesieve::masks;
  const masks::Documents description = {.lengths = device.upload(lengths, {std::ssize(lengths)}),
                                        .tokens = kTokens};
  const masks::Requirements needs = masks::check(description);
  const tilesieve::Tensor storage = device.empty<std::int32_t>(
      {needs.batch, needs.heads, tilesieve::mask_words(needs.query_length, needs.key_length)});
  return masks::prepare(description, storage, device.workspace(needs.workspace_bytes), device.stream());
}

inline std::vector<BFloat16> run(Device& device, const Inputs& given) {
  const tilesieve::AttentionInputs inputs = {.q = device.upload(given.q, {1, kTokens, kHeads, kSize}),
                                             .k = device.upload(given.k, {1, kTokens, kKvHeads, kSize}),
                                             .v = device.upload(given.v, {1, kTokens, kKvHeads, kSize}),
                                             .mask = documents(device, given.lengths)};
  const tilesieve::AttentionOutputs outputs = {.out = device.empty<BFloat16>({1, kTokens, kHeads, kSize}),
                                               .lse = device.empty<float>({1, kHeads, kTokens})};
  const tilesieve::Workspace workspace = device.workspace(tilesieve::attention_forward_workspace(inputs));
  tilesieve::attention_forward(inputs, outputs, workspace, device.stream());
  return device.download<BFloat16>(outputs.out);
}

inline void append_expected_row(const Inputs& given, int first_key, int query, int head,
                                std::vector<double>& out) {
  const int row = (query * kHeads + head) * kSize;
  std::vector<double> sums(kSize);
  double total = 0;
  for (int key = first_key; key <= query; ++key) {
    const int key_row = (key * kKvHeads + head / (kHeads / kKvHeads)) * kSize;
    double score = 0;
    for (int i = 0; i < kSize; ++i) score += given.q[row + i].value() * given.k[key_row + i].value();
    const double weight = std::exp(score / std::sqrt(kSize));
    for (int i = 0; i < kSize; ++i) sums[i] += weight * given.v[key_row + i].value();
    total += weight;
  }
  for (const double sum : sums) out.push_back(sum / total);
}

inline bool check(Device& device) {
  const Inputs given;
  std::vector<double> expected;
  int start = 0;
  for (const int length : given.lengths) {
    for (int query = start; query < start + length; ++query) {
      for (int head = 0; head < kHeads; ++head) append_expected_row(given, start, query, head, expected);
    }
    start += length;
  }
  return matches("attention", run(device, given), expected, kSize);
}

}  // namespace attention
