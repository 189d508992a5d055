#include "attention/checks.h"

#include <cmath>
#include <limits>

#include "runtime/check.h"

namespace tilesieve::attention {
namespace {

using runtime::data;
using runtime::require;
using runtime::shape;
using runtime::size;
using runtime::stride;

using Sizes = std::initializer_list<std::int64_t>;

constexpr std::size_t kAlignment = 16;  // of a mask's storage

ElementType wide_type(ElementType element) {
  return element == ElementType::kFloat64 ? element : ElementType::kFloat32;
}

void check_tensor(const char* name, const Tensor& tensor, DLDevice device, ElementType element, Sizes sizes,
                  Access access) {
  require(tensor.device == device, name, " is on ", tensor.device, ", but must be on q's device, ", device);
  require(tensor.dtype == runtime::data_type(element), name, " has dtype ", tensor.dtype, ", but must be ",
          element);
  require(runtime::has_shape(tensor, sizes), name, " has shape ", shape(tensor), ", but must be ",
          runtime::Shape{sizes});
  require(runtime::is_aligned(data(tensor), runtime::element_bytes(element)), name, " starts at ",
          data(tensor), ", which must be a multiple of its element's size");
  require(access == Access::kRead || runtime::is_contiguous(tensor), name,
          " is written, so it must be contiguous");
}

Operand checked_operand(const char* name, const Tensor& tensor, const Problem& problem, Sizes sizes,
                        Access access) {
  check_tensor(name, tensor, problem.device, problem.element, sizes, access);
  return {data(tensor), stride(tensor, 0), stride(tensor, 1), stride(tensor, 2), stride(tensor, 3)};
}

Operand checked_like_out(const char* name, const Tensor& tensor, const Problem& problem, Access access) {
  return checked_operand(name, tensor, problem,
                         {problem.batch, problem.query_length, problem.heads, problem.value_size}, access);
}

RowOperand checked_like_lse(const char* name, const Tensor& tensor, const Problem& problem, Access access) {
  check_tensor(name, tensor, problem.device, wide_type(problem.element),
               {problem.batch, problem.heads, problem.query_length}, access);
  return {data(tensor), stride(tensor, 0), stride(tensor, 1), stride(tensor, 2)};
}

void* checked_like_sink(const char* name, const Tensor& tensor, const Problem& problem, Access access) {
  check_tensor(name, tensor, problem.device, wide_type(problem.element), {problem.heads}, access);
  return data(tensor);
}

struct Extents {
  int batch;
  int tokens;
  int heads;
  int channels;
};

Extents checked_extents(const char* name, const Tensor& tensor) {
  require(tensor.ndim == 4, name, " has shape ", shape(tensor), ", but must be [batch, tokens, heads, size]");
  require(size(tensor, 2) > 0 && size(tensor, 3) > 0, name, " has shape ", shape(tensor),
          ", but must have at least one head and one channel");
  const auto extent = [&](int axis) {
    require(size(tensor, axis) <= kMaxTokens, name, " has shape ", shape(tensor),
            ", but no axis may be longer than ", kMaxTokens);
    return static_cast<int>(size(tensor, axis));
  };
  return {extent(0), extent(1), extent(2), extent(3)};
}

// Both are used in float32, so they must fit it.
void set_score_options(Problem& problem, const AttentionInputs& inputs) {
  using Limits = std::numeric_limits<float>;
  problem.scale = inputs.scale.value_or(1 / std::sqrt(problem.head_size));
  require(std::abs(problem.scale) <= Limits::max(), "scale is ", problem.scale,
          ", but must be finite in float32");
  problem.softcap = inputs.softcap.value_or(0);
  require(!inputs.softcap || (problem.softcap >= Limits::min() && problem.softcap <= Limits::max()),
          "softcap is ", problem.softcap, ", but must be positive and finite in float32, or None");
}

MaskParams checked_mask(const Mask& mask, const Problem& problem) {
  const Tensor& storage = mask.storage;
  require(mask.query_length == problem.query_length && mask.key_length == problem.key_length,
          "mask was built for ", mask.query_length, " queries and ", mask.key_length, " keys, but q has ",
          problem.query_length, " and k has ", problem.key_length);
  require(storage.device == problem.device, "mask is on ", storage.device, ", but must be on q's device, ",
          problem.device);
  const std::int64_t words = mask_words(mask.query_length, mask.key_length);
  require(storage.dtype == runtime::kInt32 && storage.ndim == 3 && size(storage, 2) == words,
          "mask's storage is ", storage.dtype, " ", shape(storage), ", but must be int32 [batch, heads, ",
          words, "]");
  require(runtime::is_contiguous(storage) && runtime::is_aligned(data(storage), kAlignment),
          "mask's storage must be contiguous and aligned to ", kAlignment, " bytes");

  const std::int64_t batch = size(storage, 0);
  const std::int64_t heads = size(storage, 1);
  require(batch == 1 || batch == problem.batch, "mask has batch size ", batch, ", but must have 1 or q's, ",
          problem.batch);
  require(heads > 0 && problem.heads % heads == 0, "mask has ", heads, " heads, which must divide q's ",
          problem.heads);
  return {.query_length = problem.query_length,
          .key_length = problem.key_length,
          .planes = data<const int>(storage),
          .batch_stride = batch == 1 ? 0 : heads * words,
          .plane_stride = words,
          .heads_per_plane = static_cast<int>(problem.heads / heads)};
}

void set_mask(Problem& problem, const AttentionInputs& inputs) {
  if (inputs.mask) {
    require(!inputs.causal, "causal is set beside a mask; ask for causality when building the mask instead");
    problem.mask_kind = MaskKind::kIntervals;
    problem.mask = checked_mask(*inputs.mask, problem);
  } else {
    problem.mask_kind = inputs.causal ? MaskKind::kCausal : MaskKind::kDense;
    problem.mask = {.query_length = problem.query_length,
                    .key_length = problem.key_length,
                    .heads_per_plane = problem.heads};
  }
}

}  // namespace

Problem checked_problem(const AttentionInputs& inputs) {
  const DLDevice device = inputs.q.device;
  require<Unsupported>(device.device_type == kDLCPU || device.device_type == kDLCUDA, "q is on ", device,
                       ", but attention runs on the CPU and on CUDA devices");
  const std::optional<ElementType> element = runtime::element_type(inputs.q);
  if (!element) {
    runtime::fail("q has dtype ", inputs.q.dtype, ", but must be float16, bfloat16, float32 or float64");
  }
  const Extents q = checked_extents("q", inputs.q);
  const Extents k = checked_extents("k", inputs.k);
  const Extents v = checked_extents("v", inputs.v);
  require(q.heads % k.heads == 0, "k has ", k.heads, " heads, which must divide q's ", q.heads,
          "; tensors are [batch, tokens, heads, size]");

  Problem problem = {.device = device,
                     .element = *element,
                     .batch = q.batch,
                     .query_length = q.tokens,
                     .key_length = k.tokens,
                     .heads = q.heads,
                     .kv_heads = k.heads,
                     .head_size = q.channels,
                     .value_size = v.channels};
  problem.q =
      checked_operand("q", inputs.q, problem, {q.batch, q.tokens, q.heads, q.channels}, Access::kRead);
  problem.k =
      checked_operand("k", inputs.k, problem, {q.batch, k.tokens, k.heads, q.channels}, Access::kRead);
  problem.v =
      checked_operand("v", inputs.v, problem, {q.batch, k.tokens, k.heads, v.channels}, Access::kRead);
  if (inputs.sink) {
    problem.sink = checked_like_sink("sink", *inputs.sink, problem, Access::kRead);
    problem.sink_stride = stride(*inputs.sink, 0);
  }
  set_score_options(problem, inputs);
  set_mask(problem, inputs);
  return problem;
}

Results checked_results(const Problem& problem, const AttentionOutputs& outputs, Access access) {
  return {checked_like_out("out", outputs.out, problem, access),
          checked_like_lse("lse", outputs.lse, problem, access)};
}

Gradients checked_gradients(const Problem& problem, const AttentionInputs& inputs,
                            const AttentionGradients& gradients) {
  const auto gradient_of = [&](const Tensor& input, const char* name, const Tensor& gradient) {
    return checked_operand(name, gradient, problem,
                           {size(input, 0), size(input, 1), size(input, 2), size(input, 3)}, Access::kWrite);
  };
  Gradients checked = {.d_out = checked_like_out("d_out", gradients.d_out, problem, Access::kRead),
                       .d_q = gradient_of(inputs.q, "d_q", gradients.d_q),
                       .d_k = gradient_of(inputs.k, "d_k", gradients.d_k),
                       .d_v = gradient_of(inputs.v, "d_v", gradients.d_v),
                       .deterministic = gradients.deterministic};
  if (gradients.d_lse) checked.d_lse = checked_like_lse("d_lse", *gradients.d_lse, problem, Access::kRead);
  if (gradients.d_sink) {
    require(inputs.sink.has_value(), "d_sink is given, but there is no sink");
    checked.d_sink = checked_like_sink("d_sink", *gradients.d_sink, problem, Access::kWrite);
  }
  return checked;
}

}  // namespace tilesieve::attention
