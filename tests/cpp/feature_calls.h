// Calls of the public attention operators, on tensors of zeros that serve the CPU and the fake GPUs alike.
#pragma once

#include <array>
#include <deque>
#include <vector>

#include "runtime/tensor.h"
#include "tilesieve/decode.h"
#include "tilesieve/neighborhood.h"

namespace tilesieve::fixtures {

enum class Operator : std::uint8_t { kMasked, kDecode, kNeighborhood, kUnfused };
enum class Masking : std::uint8_t { kNone, kCausal, kIntervals, kWindow, kBlocks };

struct Features {
  Operator op = Operator::kMasked;
  std::int64_t size = 64;
  std::int64_t value_size = size;
  std::int64_t heads = 1;  // of queries, over one of keys
  Masking masking = Masking::kNone;
  bool sink = false;
  std::optional<double> softcap;
  bool maxima = false;
  bool misaligned = false;
  bool deterministic = false;
  bool paged = false;
  std::vector<GridAxis> axes;
  bool bias = false;
  bool extra_keys = false;  // with masks for both kinds of key
};

class FeatureCall {
 public:
  static constexpr std::int64_t kKeys = 256;  // unless there is a grid

  FeatureCall(const Features& features, DLDevice device, DLDataType dtype, std::int64_t queries)
      : features_(features), device_(device), dtype_(dtype), queries_(queries) {
    if (features.axes.empty()) return;
    keys_ = 1;
    for (const GridAxis& axis : features.axes) keys_ *= axis.length;
    queries_ = keys_;
  }

  // Returns the bytes of scratch that it took.
  std::size_t forward() {
    switch (features_.op) {
      case Operator::kMasked:
        return run(attention_forward_workspace, attention_forward, masked_inputs());
      case Operator::kDecode:
        return run(decode_attention_workspace, decode_attention, decode_inputs());
      case Operator::kNeighborhood:
        return run(neighborhood_forward_workspace, neighborhood_forward, neighborhood_inputs());
      case Operator::kUnfused:
        break;
    }
    const Tensor weights = like_q(neighborhood_window_keys(features_.axes));
    neighborhood_scores(features_.axes, q(), k(), weights, nullptr);
    neighborhood_sum(features_.axes, weights, v(), like_q(features_.value_size), nullptr);
    return 0;
  }

  void backward() {
    if (features_.op == Operator::kMasked) {
      differentiate(attention_backward_workspace, attention_backward, masked_inputs(),
                    gradients<AttentionGradients>());
    } else if (features_.op == Operator::kNeighborhood) {
      const NeighborhoodInputs inputs = neighborhood_inputs();
      const NeighborhoodInputs alike = neighborhood_inputs();
      auto wanted = gradients<NeighborhoodGradients>();
      wanted.d_bias = alike.bias;
      wanted.d_extra_k = alike.extra_k;
      wanted.d_extra_v = alike.extra_v;
      differentiate(neighborhood_backward_workspace, neighborhood_backward, inputs, wanted);
    } else {
      const Tensor weights = like_q(neighborhood_window_keys(features_.axes));
      neighborhood_transposed_sum(features_.axes, weights, q(), k(), nullptr);
    }
  }

 private:
  static constexpr std::int64_t kPageSize = 16;
  static constexpr std::int64_t kExtraKeys = 5;
  static constexpr std::int64_t kBlock = 128;

  struct alignas(128) Line {
    std::array<char, 128> bytes;
  };

  Workspace zeros(std::size_t bytes) {
    return {memory_.emplace_back(bytes / sizeof(Line) + 2).data(), bytes};
  }

  Tensor tensor(DLDataType dtype, std::vector<std::int64_t> sizes) {
    std::size_t bytes = dtype.bits / 8;
    for (const std::int64_t size : sizes) bytes *= static_cast<std::size_t>(size);
    std::vector<std::int64_t>& shape = shapes_.emplace_back(std::move(sizes));
    return {zeros(bytes).data, device_, static_cast<int>(shape.size()), dtype, shape.data(), nullptr, 0};
  }

  Tensor lengths() {
    const Tensor result = tensor(runtime::kInt32, {1});
    *static_cast<int*>(result.data) = kKeys - 3;
    return result;
  }

  DLDataType wide() const { return {kDLFloat, static_cast<std::uint8_t>(dtype_.bits == 64 ? 64 : 32), 1}; }

  Tensor like_q(std::int64_t size) { return tensor(dtype_, {1, queries_, features_.heads, size}); }
  Tensor like_k(std::int64_t keys, std::int64_t size) {
    if (features_.paged) return tensor(dtype_, {keys / kPageSize, kPageSize, 1, size});
    return tensor(dtype_, {1, keys, 1, size});
  }
  Tensor q() { return like_q(features_.size); }
  Tensor k() { return like_k(keys_, features_.size); }
  Tensor v() { return like_k(keys_, features_.value_size); }

  Tensor as_input(Tensor given) const {
    if (features_.misaligned) given.byte_offset = dtype_.bits / 8;
    return given;
  }

  std::optional<Mask> mask() {
    if (features_.masking == Masking::kNone || features_.masking == Masking::kCausal) return std::nullopt;
    masks::Description description =
        masks::SlidingWindow{.tokens = keys_, .window = {40, 9}, .causal = false, .query_length = queries_};
    if (features_.masking == Masking::kIntervals) {
      description = masks::Intervals{tensor(runtime::kInt32, {1, 1, keys_, 2}), true, queries_};
    }
    const Tensor storage = tensor(runtime::kInt32, {1, 1, mask_words(queries_, keys_)});
    Mask result =
        masks::prepare(description, storage, zeros(masks::check(description).workspace_bytes), nullptr);
    if (features_.masking == Masking::kBlocks) {
      result.blocks = tensor(runtime::kBool, {1, 1, (queries_ + kBlock - 1) / kBlock, keys_ / kBlock});
    }
    return result;
  }

  AttentionInputs masked_inputs() {
    AttentionInputs inputs = {.q = as_input(q()),
                              .k = as_input(k()),
                              .v = as_input(v()),
                              .mask = mask(),
                              .causal = features_.masking == Masking::kCausal,
                              .softcap = features_.softcap};
    if (features_.sink) inputs.sink = tensor(wide(), {features_.heads});
    if (features_.maxima) inputs.block_maxima = kBlock;
    return inputs;
  }

  DecodeInputs decode_inputs() {
    DecodeInputs inputs = {.q = q(), .k = k(), .v = v(), .lengths = lengths(), .mask = mask(), .window = 100};
    if (features_.paged) inputs.page_table = tensor(runtime::kInt32, {1, keys_ / kPageSize});
    return inputs;
  }

  NeighborhoodInputs neighborhood_inputs() {
    NeighborhoodInputs inputs = {.q = q(), .k = k(), .v = v(), .axes = features_.axes};
    if (features_.bias) {
      std::vector<std::int64_t> shape = {features_.heads};
      for (const GridAxis& axis : features_.axes) shape.push_back(2 * axis.window - 1);
      inputs.bias = tensor(wide(), shape);
    }
    if (features_.extra_keys) {
      inputs.key_mask = tensor(runtime::kBool, {1, keys_});
      inputs.extra_k = like_k(kExtraKeys, features_.size);
      inputs.extra_v = like_k(kExtraKeys, features_.value_size);
      inputs.extra_mask = tensor(runtime::kBool, {1, kExtraKeys});
    }
    return inputs;
  }

  AttentionOutputs outputs() {
    const DLDataType dtype = dtype_.bits == 8 ? DLDataType{kDLBfloat, 16, 1} : dtype_;
    AttentionOutputs results = {tensor(dtype, {1, queries_, features_.heads, features_.value_size}),
                                tensor(wide(), {1, features_.heads, queries_})};
    if (features_.maxima)
      results.block_maxima = tensor(wide(), {1, features_.heads, queries_, keys_ / kBlock});
    return results;
  }

  template <class Gradients>
  Gradients gradients() {
    return {
        .d_out = outputs().out, .d_q = q(), .d_k = k(), .d_v = v(), .deterministic = features_.deterministic};
  }

  std::size_t run(auto scratch_bytes, auto pass, const auto& inputs) {
    const Workspace scratch = zeros(scratch_bytes(inputs));
    pass(inputs, outputs(), scratch, nullptr);
    return scratch.bytes;
  }

  void differentiate(auto scratch_bytes, auto pass, const auto& inputs, const auto& wanted) {
    const AttentionOutputs results = outputs();
    pass(inputs, results, wanted, zeros(scratch_bytes(inputs, results, wanted)), nullptr);
  }

  Features features_;
  DLDevice device_;
  DLDataType dtype_;
  std::int64_t queries_;
  std::int64_t keys_ = kKeys;
  std::deque<std::vector<Line>> memory_;
  std::deque<std::vector<std::int64_t>> shapes_;
};

}  // namespace tilesieve::fixtures
