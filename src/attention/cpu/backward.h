// The backward pass on the CPU, for any mask type.
//
// No two workers ever add to the same gradient. With enough KV heads to go round, a worker takes a whole one
// and finds dQ, dK and dV in one sweep. Otherwise a sweep over query tiles finds dQ, and another over key
// tiles dK and dV, which computes the scores twice. Both ways add the same terms in the same order.
#pragma once

#include <cmath>
#include <limits>
#include <vector>

#include "attention/cpu/backward_worker.h"
#include "attention/cpu/bias_gradient.h"

namespace tilesieve::attention::cpu {

template <class T, AttentionMask M>
class Backward {
 public:
  Backward(const Context<T>& context, const typename M::Params& params)
      : context_(context),
        params_(params),
        query_tiles_(M(params, 0, 0).queries().count()),
        key_tiles_(M(params, 0, 0).keys().count()) {}

  std::size_t workspace_bytes() const {
    Arena arena;
    lay_out(arena);
    return arena.bytes();
  }

  void run(const Results& results, const Gradients& gradients, Workspace workspace) const {
    const Problem& problem = context_.problem;
    Arena arena(workspace);
    Scratch scratch = lay_out(arena);
    const BackwardOperands operands = {results, gradients, scratch.delta};

    for_each_item(problem.batch, problem.heads, query_tiles_, [&](Head head, int query_tile, int worker) {
      scratch.workers[worker].find_deltas(mask_of(head), head, query_tile, operands);
    });
    if (gradients.d_sink != nullptr) find_sink_gradient(operands);
    if (one_sweep()) {
      sweep_heads(scratch, operands);
    } else {
      const BiasSums& sums = scratch.bias_sums;
      for_each_item(problem.batch, problem.heads, sums.shares(), [&](Head head, int share, int worker) {
        // Without a bias a share is one tile, and the mask's order balances them.
        const int ordered = problem.bias == nullptr ? mask_of(head).query_tile_at(share) : share;
        sweep_share(scratch.workers[worker], head, ordered, /*sum_keys=*/false, sums, operands);
      });
      sweep_key_tiles(scratch.workers, operands);
    }
    if (gradients.d_bias != nullptr) scratch.bias_sums.total(static_cast<T*>(gradients.d_bias));
  }

 private:
  using Worker = BackwardWorker<T, M>;

  struct Scratch {
    RowOperand delta;
    BiasSums bias_sums;
    std::vector<Worker> workers;
  };

  // One sweep takes five products a tile but may leave workers idle; two take seven.
  bool one_sweep() const {
    const std::int64_t heads = std::int64_t{context_.problem.batch} * context_.problem.kv_heads;
    return heads > 0 && 5 * ceil_div<std::int64_t>(heads, worker_count_) * worker_count_ <= 7 * heads;
  }

  Scratch lay_out(Arena& arena) const {
    const Problem& problem = context_.problem;
    const std::int64_t rows = std::int64_t{problem.heads} * problem.query_length;
    Scratch scratch = {{arena.take<T>(problem.batch * rows), rows, problem.query_length, 1},
                       BiasSums(arena, problem, query_tiles_),
                       {}};
    scratch.workers.reserve(worker_count_);
    for (int worker = 0; worker < worker_count_; ++worker) {
      scratch.workers.emplace_back(context_, arena, one_sweep() ? key_tiles_ : 1);
    }
    return scratch;
  }

  // The query heads that share a KV head.
  Head group_member(Head kv_head, int member) const {
    return {kv_head.batch, kv_head.index * context_.group_size() + member};
  }
  M mask_of(Head head) const { return M(params_, head.batch, head.index); }

  void sweep_share(Worker& worker, Head head, int share, bool sum_keys, const BiasSums& sums,
                   const BackwardOperands& operands) const {
    const auto start = [&](std::int64_t index) {
      return static_cast<int>(index * query_tiles_ / sums.shares());
    };
    double* bias_sums = operands.gradients.d_bias != nullptr ? sums.cleared(head, share) : nullptr;
    for (int query_tile = start(share); query_tile < start(share + 1); ++query_tile) {
      worker.sweep_query_tile(mask_of(head), head, query_tile, sum_keys, bias_sums, operands);
    }
  }

  void sweep_heads(Scratch& scratch, const BackwardOperands& operands) const {
    const Problem& problem = context_.problem;
    for_each_item(problem.batch, problem.kv_heads, 1, [&](Head kv_head, int /*rank*/, int worker_index) {
      Worker& worker = scratch.workers[worker_index];
      worker.clear_key_sums();
      for (int member = 0; member < context_.group_size(); ++member) {
        const Head head = group_member(kv_head, member);
        for (int share = 0; share < scratch.bias_sums.shares(); ++share) {
          sweep_share(worker, head, share, /*sum_keys=*/true, scratch.bias_sums, operands);
        }
      }
      const M mask = mask_of(group_member(kv_head, 0));
      for (int key_tile = 0; key_tile < key_tiles_; ++key_tile) {
        worker.store_key_sums(mask, kv_head, key_tile, /*held_tile=*/key_tile, operands.gradients);
      }
    });
  }

  void sweep_key_tiles(std::vector<Worker>& workers, const BackwardOperands& operands) const {
    const Problem& problem = context_.problem;
    for_each_item(problem.batch, problem.kv_heads, key_tiles_, [&](Head kv_head, int rank, int worker_index) {
      Worker& worker = workers[worker_index];
      const M mask = mask_of(group_member(kv_head, 0));
      const int key_tile = mask.key_tile_at(rank);
      worker.clear_key_sums();
      for (int member = 0; member < context_.group_size(); ++member) {
        const Head head = group_member(kv_head, member);
        worker.sweep_key_tile(mask_of(head), head, key_tile, operands);
      }
      worker.store_key_sums(mask, kv_head, key_tile, /*held_tile=*/0, operands.gradients);
    });
  }

  // The sink is a logit whose value is 0, so each row gives it -probability * delta.
  void find_sink_gradient(const BackwardOperands& operands) const {
    const Problem& problem = context_.problem;
    for_each_item(1, problem.heads, 1, [&](Head head, int /*rank*/, int /*worker*/) {
      const T sink = context_.sink(head.index);
      double gradient = 0;
      for (; head.batch < problem.batch && sink != -std::numeric_limits<T>::infinity(); ++head.batch) {
        for (int token = 0; token < problem.query_length; ++token) {
          gradient -=
              std::exp(sink - at<T>(operands.results.lse, head, token)) * at<T>(operands.delta, head, token);
        }
      }
      static_cast<T*>(operands.gradients.d_sink)[head.index] = static_cast<T>(gradient);
    });
  }

  Context<T> context_;
  typename M::Params params_;
  int query_tiles_;
  int key_tiles_;
  int worker_count_ = runtime::worker_count();
};

}  // namespace tilesieve::attention::cpu
