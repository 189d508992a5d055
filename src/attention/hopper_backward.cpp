// The Hopper back end's backward pass.
#include "attention/gpu_arguments.h"
#include "attention/hopper.h"
#include "attention/hopper_call.h"

namespace tilesieve::attention::hopper {
namespace {

using Pass = PassVariant::Pass;

// All are set by the delta pass. Those that blocks contend for have a cache line each.
class Counters {
 public:
  Counters(runtime::Carver& carver, int key_tiles)
      : count_(kLines * kLine + key_tiles), first_(carver.take<int>(count_)) {}

  int* all() const { return first_; }
  std::int64_t count() const { return count_; }
  static int count_before(std::size_t kernel) { return static_cast<int>(kernel * kLine); }

  int* next_ticket(std::ptrdiff_t kernel) const { return first_ + kernel * kLine; }
  int* next_to_close() const { return next_ticket(kLines - 1); }
  int* warps_done() const { return next_ticket(kLines); }

 private:
  static constexpr std::int64_t kLine = 32;
  static constexpr std::int64_t kLines = 4;

  std::int64_t count_;
  int* first_;
};

class BackwardCall : public Call {
 public:
  BackwardCall(const Problem& problem, const Results& results, const Gradients& gradients, void* workspace,
               Stream stream)
      : Call(problem, workspace, stream),
        jobs_(backward_jobs(problem, gradients.deterministic, capacity())),
        key_plan_(plan_for(jobs_.back())),
        parts_per_head_(key_plan_.schedule.streams.per_batch / problem.kv_heads),
        out_(place_like_q(results.out, problem.value_size)),
        d_out_(place_like_q(gradients.d_out, problem.value_size)),
        d_q_(place_like_q(gradients.d_q, problem.head_size)),
        d_k_(place_like_k(gradients.d_k, gradients.d_extra_k, problem.head_size)),
        d_v_(place_like_k(gradients.d_v, gradients.d_extra_v, problem.value_size)),
        d_k_rows_(carve_parts(d_k_)),
        d_v_rows_(carve_parts(d_v_)),
        lse_(row_values(results.lse)),
        d_lse_(row_values(gradients.d_lse)),
        d_sink_(static_cast<float*>(gradients.d_sink)),
        scratch_(carve_scratch()),
        counters_(carver, sums_dq() ? key_plan_.schedule.streams.count * key_plan_.schedule.tiles : 0) {
    require_writable("d_q", d_q_);
    require_writable("d_k", d_k_);
    require_writable("d_v", d_v_);
  }

  void run() const {
    const runtime::ContextGuard context(device);
    if (query_rows() == 0) {
      for (const Placed* output : {&d_k_.main, &d_v_.main, &d_k_.extra, &d_v_.extra}) zero(*output);
    } else {
      differentiate();
    }
    if (d_sink_ != nullptr) {
      launch({.pass = Pass::kDsink, .query_tile = query_tile()}, {static_cast<unsigned>(problem.heads)},
             DsinkParams{scratch_, sinks(problem), d_sink_, problem.batch});
    }
  }

 private:
  bool sums_dq() const { return jobs_.back() == Job::kBackward; }
  int query_tile() const { return key_plan_.variant.tile().queries; }
  int query_tiles() const { return problem.batch * problem.heads * key_plan_.query_tiles; }
  int sums_per_tile() const {
    return sums_dq() ? query_tile() * ceil_div(key_plan_.variant.shape.head_size, 64) * 64 : 0;
  }

  ResultRows carve_parts(const PlacedKeys& gradient) {
    const Placed& main = gradient.main;
    return {main.rows, gradient.extra.rows, main.tokens, main.columns,
            parts_per_head_ > 1 ? carver.take<float>(elements(main) * parts_per_head_) : nullptr};
  }

  QueryScratch carve_scratch() {
    const std::int64_t tiles = query_tiles();
    return {carver.take<RowTerms<1>>(tiles * query_tile()), carver.take<float>(tiles * sums_per_tile()),
            problem.heads, key_plan_.query_tiles,
            jobs_.front() == Job::kDq ? carver.take<RowTerms<1>>(query_rows()) : nullptr};
  }

  void differentiate() const {
    fetch_inputs();
    fetch(out_);
    fetch(d_out_);
    with_maps(key_plan_, [&]<class Maps>(const Maps& maps) {
      using Masks = MasksOf<Maps>;
      launch({Pass::kDelta, problem.element, query_tile(), kIsOnGrid<Masks>},
             {static_cast<unsigned>(query_tiles())},
             DeltaParams<Masks>{out_.rows, d_out_.rows, lse_, d_lse_, scratch_, maps.mask, counters_.all(),
                                counters_.count(), out_.columns / 8, sums_per_tile() / 4,
                                Counters::count_before(sums_dq() ? jobs_.size() - 1 : 0), problem.batch});
    });
    if (problem.key_length == 0) {
      zero(d_q_);
      return;
    }

    int kernel = 0;
    for (const Job job : jobs_) {
      const Plan plan = job == jobs_.back() ? key_plan_ : plan_for(job);
      with_maps(plan, [&](const auto& maps) { multiply(plan, maps, counters_.next_ticket(kernel++)); });
    }
    if (parts_per_head_ > 1) add_parts();
  }

  template <class Maps>
  void multiply(const Plan& plan, const Maps& maps, int* next_ticket) const {
    using Params = GradientParams<MasksOf<Maps>>;
    const MainVariant& variant = plan.variant;
    const int tickets = plan.schedule.tickets();
    const ResultRows d_q = {.main = d_q_.rows, .tokens = d_q_.tokens, .size = d_q_.columns};
    const Params params = {inputs(plan, maps, next_ticket),
                           maps.of_queries(d_out_, query_slots(variant)),
                           scratch_,
                           variant.owns_queries() ? d_q : d_k_rows_,
                           d_v_rows_,
                           static_cast<float>(problem.scale)};
    if (variant.job == Job::kBackward) {
      launch(variant, std::max(tickets, query_tiles()),
             BackwardParams<MasksOf<Maps>>{params, maps.of_keys(d_k_, kSm90StoredRows),
                                           maps.of_keys(d_v_, kSm90StoredRows), d_q_.rows,
                                           counters_.next_to_close(), counters_.warps_done()});
    } else if (variant.shape.is_wide()) {
      const auto summed = variant.owns_queries()
                              ? maps.of_keys(k, kSm90WideRows)
                              : maps.of_queries(variant.job == Job::kDk ? q : d_out_, kSm90WideRows);
      launch(variant, tickets, WideParams<Params>{params, summed});
    } else {
      launch(variant, tickets, params);
    }
  }

  void add_parts() const {
    const auto gradient = [](const ResultRows& rows) {
      return PartsParams::Gradient{rows.parts, rows.main.data, rows.size / 4};
    };
    const std::int64_t rows = std::int64_t{problem.batch} * problem.key_length * problem.kv_heads;
    launch({Pass::kParts, problem.element},
           {blocks_for(rows * std::max(problem.head_size, problem.value_size) / 4).x, 2},
           PartsParams{{gradient(d_k_rows_), gradient(d_v_rows_)},
                       rows,
                       problem.key_length,
                       problem.kv_heads,
                       parts_per_head_});
  }

  const std::span<const Job> jobs_;
  const Plan key_plan_;  // its query tiles lay the scratch out
  const int parts_per_head_;
  const Placed out_;
  const Placed d_out_;
  const Placed d_q_;
  const PlacedKeys d_k_;
  const PlacedKeys d_v_;
  const ResultRows d_k_rows_;
  const ResultRows d_v_rows_;
  const RowValues lse_;
  const RowValues d_lse_;
  float* const d_sink_;
  const QueryScratch scratch_;
  const Counters counters_;
};

}  // namespace

std::size_t backward_workspace(const Problem& problem, const Results& results, const Gradients& gradients) {
  return BackwardCall(problem, results, gradients, nullptr, nullptr).workspace_bytes();
}

void backward(const Problem& problem, const Results& results, const Gradients& gradients, Workspace workspace,
              Stream stream) {
  BackwardCall(problem, results, gradients, workspace.data, stream).run();
}

}  // namespace tilesieve::attention::hopper
