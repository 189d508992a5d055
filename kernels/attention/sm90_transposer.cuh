// Spare producer warps that transpose each tile of an e4m3 V as it arrives.
#pragma once

#include "attention/transposed_values.cuh"
#include "common/sm90_sync.cuh"

namespace tilesieve {

// Lives in shared memory, and offers the consumers its values as a Feed does.
template <int kValueSize, int kStages, int kWarps>
struct Transposer {
  TransposedValues<kValueSize> stages[kStages];
  Ring<kStages> value_ring;

  TS_DEVICE void init(int consumer_warps) { value_ring.init(consumer_warps, kWarps * kWarpArrivals); }
  TS_DEVICE auto& values(uint32_t step) { return stages[step % kStages]; }

  TS_DEVICE void run(auto& feed, int warp) {
    uint32_t step = 0;
    feed.scheduler.template follow<false>(1, [&](const auto&... /*visit*/) {
      Barrier& filled = value_ring.acquire(step, "a free stage for transposed values");
      feed.value_ring.wait(step, "values to transpose");
#pragma unroll 1
      for (int first = 0; first < kTransposedKeys; first += kWarps * kWarpSize)
        values(step).take_keys(feed.values(step), first + warp * kWarpSize);
      feed.value_ring.release(step++);
      fence_for_async_readers();
      filled.arrive_as_warp();
    });
  }
};

}  // namespace tilesieve
