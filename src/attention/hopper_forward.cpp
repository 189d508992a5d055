// The Hopper back end's forward pass.
#include "attention/gpu_arguments.h"
#include "attention/hopper.h"
#include "attention/hopper_call.h"

namespace tilesieve::attention::hopper {
namespace {

class ForwardCall : public Call {
 public:
  ForwardCall(const Problem& problem, void* workspace, Stream stream)
      : Call(problem, workspace, stream), next_ticket_(carver.take<int>(1)) {}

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
    runtime::zero_async(next_ticket_, sizeof(int), stream);
    with_maps(plan, [&]<class Maps>(const Maps& maps) {
      using Params = ForwardParams<MasksOf<Maps>>;
      const Params params = {inputs(plan, maps, next_ticket_),
                             maps.of_queries(out, kSm90StoredRows),
                             {.main = out.rows, .tokens = out.tokens, .size = out.columns},
                             lse,
                             sinks(problem),
                             problem.fp8.value_or(Descales{}),
                             results.maxima};
      if (!plan.variant.shape.is_wide()) return launch(plan.variant, plan.schedule.tickets(), params);
      launch(plan.variant, plan.schedule.tickets(),
             WideParams<Params>{params, maps.of_keys(v, kSm90WideRows)});
    });
  }

 private:
  int* const next_ticket_;
};

}  // namespace

std::size_t forward_workspace(const Problem& problem) {
  return ForwardCall(problem, nullptr, nullptr).workspace_bytes();
}

void forward(const Problem& problem, const Results& results, Workspace workspace, Stream stream) {
  ForwardCall(problem, workspace.data, stream).run(results);
}

}  // namespace tilesieve::attention::hopper
