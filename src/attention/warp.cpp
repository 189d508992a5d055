#include "attention/warp.h"

#include <bit>
#include <optional>
#include <utility>

#include "attention/gpu_arguments.h"
#include "attention/variants.h"
#include "attention/warp_plan.h"
#include "attention/warp_sums.h"
#include "runtime/carver.h"
#include "runtime/check.h"

namespace tilesieve::attention::warp {
namespace {

using runtime::require;

// Turns operands into rows, and finds the largest piece in which all of them can be moved.
class RowLayout {
 public:
  explicit RowLayout(ElementType element) : element_bytes_(runtime::element_bytes(element)) {
    require<Unsupported>(
        element != ElementType::kFloat64,
        "the tensors are float64, but attention on the GPU takes float16, bfloat16 or float32");
  }

  StridedRows strided(const Operand& operand, int size) const {
    return {{static_cast<char*>(operand.data), operand.token_stride * element_bytes_,
             operand.channel_stride * element_bytes_, size},
            operand.batch_stride * element_bytes_,
            operand.head_stride * element_bytes_};
  }

  StridedRows add(const Operand& operand, int size) {
    const StridedRows rows = strided(operand, size);
    if (operand.data == nullptr) return rows;
    offsets_ |= reinterpret_cast<std::uintptr_t>(operand.data) | (size * element_bytes_) |
                rows.first.token_stride | rows.batch_stride | rows.head_stride;
    if (operand.channel_stride != 1 || !std::in_range<std::uint32_t>(rows.first.token_stride))
      offsets_ |= element_bytes_;
    return rows;
  }

  int piece_bytes() const {
    const int largest = 1 << std::countr_zero(offsets_);
    return largest >= 8 ? largest : static_cast<int>(element_bytes_);
  }

 private:
  std::int64_t element_bytes_;
  std::uint64_t offsets_ = 16;
};

struct BackwardScratch {
  // Refusals come here, so that a caller meets them when it asks for the workspace.
  BackwardScratch(runtime::Carver& carver, const Problem& problem, const Gradients& gradients) {
    require<Unsupported>(
        !gradients.deterministic || gradients.d_bias == nullptr,
        "the GPU adds up the bias's gradient in no fixed order, so it cannot be deterministic; the CPU's is");
    const std::int64_t rows = std::int64_t{problem.batch} * problem.heads * problem.query_length;
    require<Unsupported>(rows <= kIntMax, "batch x heads x queries is ", rows,
                         ", but this backward pass takes at most ", kIntMax);
    terms = carver.take<RowTerms<1>>(rows);
    if (may_sum_dq(problem, gradients.deterministic)) d_q.emplace(problem, carver);
  }

  void* terms;
  std::optional<DqSums> d_q;
};

class Call {
 public:
  Call(const Problem& problem, const Results& results)
      : problem_(problem),
        device_(runtime::device(problem.device.device_id)),
        layout_(problem.element),
        params_{.q = like_q(problem.q),
                .keys = {like_keys(problem.k, problem.v), like_keys(problem.extra_k, problem.extra_v)},
                .out = like_out(results.out),
                .lse = row_values(results.lse),
                .maxima = results.maxima,
                .sinks = sinks(problem),
                .bias = {static_cast<const float*>(problem.bias)},
                .scores = score_scale(problem),
                .heads_per_kv_head = problem.heads / problem.kv_heads,
                .scale = static_cast<float>(problem.scale)} {}

  void forward(Stream stream) { launch(plan(Sweep::kForward), stream); }

  void backward(const Gradients& gradients, const BackwardScratch& scratch, Stream stream) {
    params_.d_out = like_out(gradients.d_out);
    params_.d_lse = row_values(gradients.d_lse);
    params_.d_q = like_q(gradients.d_q);
    params_.d_keys[0] = like_keys(gradients.d_k, gradients.d_v);
    params_.d_keys[1] = like_keys(gradients.d_extra_k, gradients.d_extra_v);
    params_.scratch = {scratch.terms, nullptr, problem_.heads, problem_.query_length};
    if (scratch.d_q && is_aligned()) {
      differentiate_in_one_kernel(*scratch.d_q, stream);
    } else {
      differentiate_in_two_kernels(static_cast<float*>(gradients.d_bias), stream);
    }
    if (gradients.d_sink == nullptr) return;
    runtime::kernel_for(PassVariant{.pass = PassVariant::Pass::kDsink, .query_tile = 1}, device_)
        .launch({.grid = {static_cast<unsigned>(problem_.heads)}, .threads = kPassThreads}, stream,
                DsinkParams{params_.scratch, params_.sinks, static_cast<float*>(gradients.d_sink),
                            problem_.batch});
  }

  bool is_aligned() const { return layout_.piece_bytes() == 16; }

  Plan plan(Sweep sweep, bool sums_dq = false) const {
    Tokens tokens = {problem_.batch,      problem_.heads, problem_.query_length,
                     problem_.key_length, problem_.mask,  problem_.neighborhood};
    if (sweep == Sweep::kKeyGradient) {
      tokens.heads = problem_.kv_heads;
      std::swap(tokens.own_length, tokens.other_length);
    }
    return make_plan({.sweep = sweep,
                      .element = problem_.element,
                      .head_size = problem_.head_size,
                      .value_size = problem_.value_size,
                      .mask = problem_.mask_kind,
                      .score_form = score_form(problem_),
                      .biased = problem_.bias != nullptr,
                      .records_maxima = problem_.maxima_block != 0,
                      .piece_bytes = layout_.piece_bytes(),
                      .sums_dq = sums_dq},
                     tokens, device_);
  }

 private:
  StridedRows like_q(const Operand& operand) { return layout_.add(operand, problem_.head_size); }
  StridedRows like_out(const Operand& operand) { return layout_.add(operand, problem_.value_size); }
  KeyRows like_keys(const Operand& k, const Operand& v) { return {like_q(k), like_out(v)}; }

  void differentiate_in_one_kernel(const DqSums& d_q, Stream stream) {
    const Plan over_keys = plan(Sweep::kKeyGradient, /*sums_dq=*/true);
    params_.dq_squares = d_q.squares();
    d_q.open(params_, stream);
    launch(over_keys, stream);
    d_q.close(params_, stream);
  }

  void differentiate_in_two_kernels(float* d_bias, Stream stream) {
    Plan over_queries = plan(Sweep::kQueryGradient);
    const Plan over_keys = plan(Sweep::kKeyGradient);
    if (d_bias != nullptr) start_bias_gradient(d_bias, over_queries, stream);
    launch(over_queries, stream);
    launch(over_keys, stream);
  }

  void start_bias_gradient(float* gradient, Plan& plan, Stream stream) {
    constexpr std::int64_t kMostCollectedBytes = 32 << 10;
    const std::int64_t head_bytes = std::int64_t{sizeof(float)} * problem_.neighborhood.offsets();
    const runtime::ContextGuard context(device_);
    runtime::zero_async(gradient, static_cast<std::size_t>(head_bytes * problem_.heads), stream);
    params_.bias.gradient = gradient;
    if (head_bytes > kMostCollectedBytes || plan.shared_bytes + head_bytes > device_.max_shared_bytes) return;
    params_.bias.shared_offset = static_cast<int>(plan.shared_bytes);
    plan.shared_bytes += head_bytes;
  }

  void launch(const Plan& plan, Stream stream) {
    params_.walk = plan.walk;
    runtime::kernel_for(plan.variant, device_).launch(plan.launch(), stream, params_);
  }

  const Problem& problem_;
  const runtime::Device& device_;
  RowLayout layout_;
  SweepParams params_;
};

}  // namespace

Plan forward_plan(const Problem& problem) { return Call(problem, {}).plan(Sweep::kForward); }

std::vector<Plan> backward_plans(const Problem& problem, bool deterministic) {
  const Call call(problem, {});
  if (may_sum_dq(problem, deterministic) && call.is_aligned())
    return {call.plan(Sweep::kKeyGradient, /*sums_dq=*/true)};
  return {call.plan(Sweep::kQueryGradient), call.plan(Sweep::kKeyGradient)};
}

void forward(const Problem& problem, const Results& results, Stream stream) {
  Call(problem, results).forward(stream);
}

std::size_t backward_workspace(const Problem& problem, const Gradients& gradients) {
  runtime::Carver carver;
  const BackwardScratch scratch(carver, problem, gradients);
  return carver.bytes();
}

void backward(const Problem& problem, const Results& results, const Gradients& gradients, Workspace workspace,
              Stream stream) {
  runtime::Carver carver(workspace.data);
  Call(problem, results).backward(gradients, {carver, problem, gradients}, stream);
}

void multiply(const WindowProduct& product, Stream stream) {
  const runtime::Device& device = runtime::device(product.device.device_id);
  const Neighborhood& grid = product.neighborhood;
  RowLayout layout(product.element);
  WindowProductParams params = {.queries = layout.add(product.queries, product.size),
                                .keys = layout.add(product.keys, product.size),
                                .slots = layout.strided(product.slots, grid.window_keys())};
  constexpr std::array kSweeps = {Sweep::kToSlots, Sweep::kToQueries, Sweep::kToKeys};
  const Plan plan = make_plan({.sweep = kSweeps.at(static_cast<std::size_t>(product.target)),
                               .element = product.element,
                               .head_size = product.size,
                               .value_size = product.size,
                               .mask = MaskKind::kNeighborhood,
                               .piece_bytes = layout.piece_bytes()},
                              {product.batch, product.heads, grid.tokens(), grid.tokens(), {}, grid}, device);
  params.walk = plan.walk;
  runtime::kernel_for(plan.variant, device).launch(plan.launch(), stream, params);
}

}  // namespace tilesieve::attention::warp
