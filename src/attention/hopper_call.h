// What the Hopper back end's two passes share: the operands' places, and the launches.
#pragma once

#include <optional>

#include "attention/hopper_maps.h"
#include "attention/hopper_plan.h"
#include "attention/tensor_checks.h"
#include "runtime/carver.h"

namespace tilesieve::attention::hopper {

// Absent if the copy engine cannot follow the operand.
std::optional<AlignedRows> rows_in_place(const Operand& operand, OperandShape shape, int element_bytes);

void require_writable(const char* name, const Placed& output);
void require_writable(const char* name, const PlacedKeys& output);

template <class Maps>
using MasksOf = std::remove_cvref_t<decltype(Maps::mask)>;

class Call {
 public:
  Call(const Problem& problem, void* workspace, Stream stream);

  std::size_t workspace_bytes() const { return carver.bytes(); }

 protected:
  Capacity capacity() const { return {device.sm_count, device.l2_bytes}; }
  Plan plan_for(Job job) const { return make_plan(problem, job, capacity()); }

  Placed place_like_q(const Operand& operand, int size, int element_bytes = 2);
  PlacedKeys place_like_k(const Operand& operand, const Operand& extra, int size, int element_bytes = 2);

  std::int64_t elements(const Placed& operand) const {
    return std::int64_t{problem.batch} * operand.tokens * operand.heads * operand.columns;
  }
  std::int64_t query_rows() const {
    return std::int64_t{problem.batch} * problem.heads * problem.query_length;
  }

  // Copies the operand if it was given a place in the workspace.
  void fetch(const Placed& operand) const;
  void fetch_inputs() const;
  void zero(const Placed& output) const;

  // Calls `use` with the maker of tensor maps for the problem's kind of mask.
  template <class Use>
  void with_maps(const Plan& plan, Use use) const {
    if (problem.mask_kind == MaskKind::kNeighborhood) return use(GridMaps{problem, plan.boxes});
    use(SequenceMaps{problem, problem.mask});
  }

  static int query_slots(const MainVariant& variant) {
    return variant.owns_queries() ? variant.own_rows() : variant.other_rows();
  }
  static int key_slots(const MainVariant& variant) {
    return variant.owns_queries() ? variant.other_rows() : variant.own_rows();
  }

  template <class Maps>
  // NOLINTNEXTLINE(readability-non-const-parameter): the kernel draws tickets from it
  Sm90Inputs<MasksOf<Maps>> inputs(const Plan& plan, const Maps& maps, int* next_ticket) const {
    return {.q = maps.of_queries(q, query_slots(plan.variant)),
            .k = maps.of_keys(k, key_slots(plan.variant)),
            .v = maps.of_keys(v, key_slots(plan.variant)),
            .mask = maps.mask,
            .schedule = plan.schedule,
            .next_ticket = next_ticket,
            .scores = plan.scores,
            .heads_per_kv_head = problem.heads / problem.kv_heads};
  }

  static runtime::Grid blocks_for(std::int64_t threads) {
    return {static_cast<unsigned>(ceil_div<std::int64_t>(threads, kPassThreads))};
  }

  template <class Params>
  void launch(const PassVariant& pass, runtime::Grid grid, const Params& params) const {
    runtime::kernel_for(pass, device).launch({.grid = grid, .threads = kPassThreads}, stream, params);
  }

  template <class Params>
  void launch(const MainVariant& variant, int tickets, const Params& params) const {
    const int cluster = variant.blocks();
    const int resident = std::max((device.sm_count - problem.spare_multiprocessors) / cluster, 1);
    const auto blocks = static_cast<unsigned>(std::min(tickets, resident) * cluster);
    runtime::kernel_for(variant, device)
        .launch({.grid = {blocks},
                 .threads = variant.threads(),
                 .shared_bytes = kSm90SharedBytes,
                 .cluster = static_cast<unsigned>(cluster)},
                stream, params);
  }

  const Problem& problem;
  const runtime::Device& device;
  Stream stream;
  runtime::Carver carver;
  const Placed q;
  const PlacedKeys k;
  const PlacedKeys v;

 private:
  Placed place(const Operand& operand, OperandShape shape, int element_bytes);
};

}  // namespace tilesieve::attention::hopper
