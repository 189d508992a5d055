#include "attention/checks.h"

#include <bit>
#include <cmath>
#include <limits>

#include "masks/prepared.h"
#include "runtime/check.h"

namespace tilesieve::attention {
namespace {

using runtime::require;
using runtime::size;
using runtime::stride;

Operand checked_like_out(NamedTensor given, const Problem& problem, Access access) {
  return TensorChecks(problem).operand(
      given, {problem.batch, problem.query_length, problem.heads, problem.value_size}, access);
}

RowOperand checked_like_lse(NamedTensor given, const Problem& problem, Access access) {
  const std::int64_t sizes[] = {problem.batch, problem.heads, problem.query_length};
  return {TensorChecks(problem).wide(given, {sizes}, access), stride(given.tensor, 0),
          stride(given.tensor, 1), stride(given.tensor, 2)};
}

void* checked_like_sink(NamedTensor given, const Problem& problem, Access access) {
  const std::int64_t sizes[] = {problem.heads};
  return TensorChecks(problem).wide(given, {sizes}, access);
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
  masks::check_storage(mask);

  const std::int64_t batch = size(storage, 0);
  const std::int64_t heads = size(storage, 1);
  require(batch == 1 || batch == problem.batch, "mask has batch size ", batch, ", but must have 1 or q's, ",
          problem.batch);
  require(heads > 0 && problem.heads % heads == 0, "mask has ", heads, " heads, which must divide q's ",
          problem.heads);
  return masks::checked_params(mask, problem.batch, problem.heads);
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

int checked_maxima_block(std::int64_t keys) {
  require(keys >= 16 && keys <= kMaxTokens && std::has_single_bit(static_cast<std::uint64_t>(keys)),
          "block_maxima is ", keys, ", but must be a power of two from 16 to ", kMaxTokens, ", or None");
  return static_cast<int>(keys);
}

BlockMaxima checked_maxima(const Problem& problem, const std::optional<Tensor>& given) {
  require(given.has_value() == (problem.maxima_block != 0),
          "block_maxima must be given in both the inputs and the outputs, or in neither");
  if (!given) return {};
  const int blocks = ceil_div(problem.key_length, problem.maxima_block);
  const std::int64_t sizes[] = {problem.batch, problem.heads, problem.query_length, blocks};
  return {TensorChecks(problem).wide({"block_maxima", *given}, {sizes}, Access::kWrite), blocks,
          std::countr_zero(static_cast<unsigned>(problem.maxima_block))};
}

}  // namespace

Problem checked_problem(const AttentionInputs& inputs) {
  const TensorChecks checks({"q", inputs.q}, /*takes_fp8=*/true);
  const OperandShape q = checked_shape({"q", inputs.q});
  const OperandShape k = checked_shape({"k", inputs.k});
  const OperandShape v = checked_shape({"v", inputs.v});
  require(q.heads % k.heads == 0, "k has ", k.heads, " heads, which must divide q's ", q.heads,
          "; tensors are [batch, tokens, heads, size]");

  Problem problem = {.device = checks.device(),
                     .element = checks.element(),
                     .batch = q.batch,
                     .query_length = q.tokens,
                     .key_length = k.tokens,
                     .heads = q.heads,
                     .kv_heads = k.heads,
                     .head_size = q.channels,
                     .value_size = v.channels};
  problem.q = checks.operand({"q", inputs.q}, q, Access::kRead);
  problem.k = checks.operand({"k", inputs.k}, key_shape(problem, k.tokens), Access::kRead);
  problem.v = checks.operand({"v", inputs.v}, value_shape(problem, k.tokens), Access::kRead);
  const DescaleFactors& descale = inputs.descale;
  if (checks.fp8()) {
    problem.fp8 = {checks.descale("q's descale", descale.q, q), checks.descale("k's descale", descale.k, k),
                   checks.descale("v's descale", descale.v, v)};
  } else {
    require(!descale.q && !descale.k && !descale.v, "descale is given, but q has dtype ", inputs.q.dtype,
            "; it is only for float8_e4m3fn");
  }
  if (inputs.block_maxima) problem.maxima_block = checked_maxima_block(*inputs.block_maxima);
  if (inputs.sink) {
    problem.sink = checked_like_sink({"sink", *inputs.sink}, problem, Access::kRead);
    problem.sink_stride = stride(*inputs.sink, 0);
  }
  require(inputs.spare_multiprocessors >= 0, "spare_multiprocessors is ", inputs.spare_multiprocessors,
          ", but must not be negative");
  problem.most_queries_per_key = std::clamp(inputs.most_queries_per_key, 0, problem.query_length);
  problem.spare_multiprocessors = inputs.spare_multiprocessors;
  set_score_options(problem, inputs);
  set_mask(problem, inputs);
  return problem;
}

Results checked_results(const Problem& problem, const AttentionOutputs& outputs, Access access) {
  return {checked_like_out({"out", outputs.out}, problem, access),
          checked_like_lse({"lse", outputs.lse}, problem, access),
          access == Access::kWrite ? checked_maxima(problem, outputs.block_maxima) : BlockMaxima{}};
}

Problem differentiable(Problem problem) {
  require<Unsupported>(!problem.fp8,
                       "q has dtype float8_e4m3fn, in which attention has no gradients; train in 16 bits");
  problem.maxima_block = 0;
  return problem;
}

Gradients checked_gradients(const Problem& problem, const AttentionGradients& gradients) {
  const TensorChecks checks(problem);
  const OperandShape q = {problem.batch, problem.query_length, problem.heads, problem.head_size};
  Gradients checked = {
      .d_out = checked_like_out({"d_out", gradients.d_out}, problem, Access::kRead),
      .d_q = checks.operand({"d_q", gradients.d_q}, q, Access::kWrite),
      .d_k = checks.operand({"d_k", gradients.d_k}, key_shape(problem, problem.key_length), Access::kWrite),
      .d_v = checks.operand({"d_v", gradients.d_v}, value_shape(problem, problem.key_length), Access::kWrite),
      .deterministic = gradients.deterministic};
  if (gradients.d_lse) checked.d_lse = checked_like_lse({"d_lse", *gradients.d_lse}, problem, Access::kRead);
  if (gradients.d_sink) {
    require(problem.sink != nullptr, "d_sink is given, but there is no sink");
    checked.d_sink = checked_like_sink({"d_sink", *gradients.d_sink}, problem, Access::kWrite);
  }
  return checked;
}

}  // namespace tilesieve::attention
