// Problems to plan for, and a schedule's tickets as the kernels read them.
#pragma once

#include <vector>

#include "attention/hopper_plan.h"
#include "mask_fixtures.h"

namespace tilesieve::fixtures {

inline constexpr attention::hopper::Capacity kH100 = {.sm_count = 132, .l2_bytes = 50 << 20};

// One batch entry under an interval mask that all heads share. A plan reads no tensor.
inline attention::Problem masked_problem(int queries, int keys, int heads, int kv_heads) {
  return {.element = ElementType::kBFloat16,
          .batch = 1,
          .query_length = queries,
          .key_length = keys,
          .heads = heads,
          .kv_heads = kv_heads,
          .head_size = 128,
          .value_size = 128,
          .scale = 1,
          .mask_kind = attention::MaskKind::kIntervals,
          .mask = {.query_length = queries, .key_length = keys, .heads_per_plane = heads}};
}

// In the order drawn. work(stream, rank) counts the tiles that an item meets.
template <class Work>
std::vector<Schedule::Ticket> valid_tickets(const Schedule& schedule, Work work) {
  std::vector<Schedule::Ticket> valid;
  for (int number = 0; number < schedule.tickets(); ++number) {
    const Schedule::Ticket ticket = schedule.read(number);
    if (schedule.is_valid(ticket, [&](int rank) { return work(ticket.place.stream, rank); })) {
      valid.push_back(ticket);
    }
  }
  return valid;
}

}  // namespace tilesieve::fixtures
