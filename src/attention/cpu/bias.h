// Where a strip's scores lie in the relative position bias.
#pragma once

#include "attention/cpu/slots.h"

namespace tilesieve::attention::cpu {

// Calls use(row, lane, entry) for each visible pair that has an entry, as only a neighborhood's grid keys do.
template <AttentionMask M, class Use>
void for_each_biased_pair(const M& mask, const StripQueries& queries, const KeySlots<M>& keys, Use use) {
  if constexpr (BoxMask<M>) {
    if (mask.keys().is_extra(keys.tile())) return;
    const Neighborhood& grid = mask.keys().grid;
    const Pitches pitches = {BiasCode::key<kGridAxes>(grid, {1, 0, 0}),
                             BiasCode::key<kGridAxes>(grid, {0, 1, 0}),
                             BiasCode::key<kGridAxes>(grid, {0, 0, 1})};
    const int centre = -BiasCode::query<kGridAxes>(grid, {});
    const auto query_codes = BoxSlots(mask.queries(), queries.tile).codes(pitches);
    const int* lane_codes = query_codes.data() + queries.first_slot;
    keys.for_each_pair(BoxSlots(mask.keys(), keys.tile()).codes(pitches), [&](int row, int lane, int code) {
      use(row, lane, centre + code - lane_codes[lane]);
    });
  }
}

}  // namespace tilesieve::attention::cpu
