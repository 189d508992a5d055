// Where a strip's scores lie in the relative position bias.
#pragma once

#include <concepts>

#include "attention/cpu/slots.h"
#include "masks/neighborhood.h"

namespace tilesieve::attention::cpu {

// Calls use(row, lane, entry) for each visible pair that has an entry, as only a neighborhood's grid keys do.
template <AttentionMask M, class Use>
void for_each_biased_pair(const M& mask, const StripQueries& queries, const KeySlots<M>& keys, Use use) {
  if constexpr (std::same_as<typename M::Params, NeighborhoodParams>) {
    if (mask.keys().is_extra(keys.tile())) return;
    const Neighborhood& grid = mask.keys().grid;
    std::array<int, kStrip> query_codes{};
    for (int lane = 0; lane < kStrip; ++lane) {
      query_codes[lane] =
          BiasCode::query(grid, mask.queries().position(queries.tile, queries.first_slot + lane));
    }
    keys.for_each_pair([&](int slot) { return BiasCode::key(grid, mask.keys().position(keys.tile(), slot)); },
                       [&](int row, int lane, int code) { use(row, lane, code - query_codes[lane]); });
  }
}

}  // namespace tilesieve::attention::cpu
