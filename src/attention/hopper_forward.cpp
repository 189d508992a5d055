// The Hopper back end's forward pass.
#include "attention/gpu_arguments.h"
#include "attention/hopper.h"
#include "attention/hopper_call.h"

namespace tilesieve::attention::hopper {
namespace {

class ForwardCall : public Call {
 public:
  ForwardCall(const Problem& problem, void* workspace, Stream stream)
      : Call(problem, workspace, stream),
        next_ticket_(carver.take<int>(1)),
        transposed_(place_transposed_values()) {}

  void run(const Results& results) {
    const Plan plan = plan_for(Job::kForward);
    const Placed out = place_like_q(results.out, problem.value_size);
    require_writable("out", out);
    if (query_rows() == 0) return;

    const runtime::ContextGuard context(device);
    auto* lse = static_cast<float*>(results.lse.data);
    if (problem.key_length == 0) {
      zero(out);
      launch({.pass = PassVariant::Pass::kKeyless}, blocks_for(query_rows()),
             KeylessParams{lse, sinks(problem), query_rows(), problem.heads, problem.query_length});
      return;
    }

    fetch_inputs();
    if (transposed_) transpose_values(*transposed_);
    runtime::zero_async(next_ticket_, sizeof(int), stream);
    with_maps(plan, [&]<class Maps>(const Maps& maps) {
      using Params = ForwardParams<MasksOf<Maps>>;
      Params params = {inputs(plan, maps, next_ticket_),
                       maps.of_queries(out, kSm90StoredRows),
                       {.main = out.rows, .tokens = out.tokens, .size = out.columns},
                       lse,
                       sinks(problem),
                       problem.fp8.value_or(Descales{}),
                       results.maxima};
      if (transposed_) params.v = maps.of_keys({.main = *transposed_}, kTransposedKeys);
      if (!plan.variant.shape.is_wide()) return launch(plan.variant, plan.schedule.tickets(), params);
      launch(plan.variant, plan.schedule.tickets(),
             WideParams<Params>{params, maps.of_keys(v, kSm90WideRows)});
    });
  }

 private:
  std::optional<Placed> place_transposed_values() {
    if (!problem.fp8 || !variant_for(problem, Job::kForward).takes_transposed_values()) return std::nullopt;
    const int rows = ceil_div(problem.key_length, kTransposedKeys) * kTransposedKeys;
    const std::int64_t head_bytes = std::int64_t{rows} * kTransposedKeys;
    const std::int64_t batch_bytes = head_bytes * problem.kv_heads;
    return Placed{.tokens = rows,
                  .heads = problem.kv_heads,
                  .columns = kTransposedKeys / 2,
                  .rows = {.data = carver.take<char>(batch_bytes * problem.batch),
                           .batch_stride = batch_bytes,
                           .token_stride = kTransposedKeys,
                           .head_stride = head_bytes}};
  }

  void transpose_values(const Placed& transposed) const {
    const int tiles = transposed.tokens / kTransposedKeys;
    launch({.pass = PassVariant::Pass::kTranspose},
           {static_cast<unsigned>(problem.batch * problem.kv_heads * tiles)},
           TransposeParams{v.main.rows, transposed.rows, problem.key_length, tiles, problem.kv_heads,
                           problem.value_size / 16});
  }

  int* const next_ticket_;
  const std::optional<Placed> transposed_;
};

}  // namespace

std::size_t forward_workspace(const Problem& problem) {
  return ForwardCall(problem, nullptr, nullptr).workspace_bytes();
}

void forward(const Problem& problem, const Results& results, Workspace workspace, Stream stream) {
  ForwardCall(problem, workspace.data, stream).run(results);
}

}  // namespace tilesieve::attention::hopper
