// An e4m3 product wants V with its keys along the rows, so spare producer warps transpose each tile. They
// also put every 16 keys in the order in which a thread holds their weights, which spares the consumers all
// shuffles.
#pragma once

#include "common/sm90_sync.cuh"
#include "common/sm90_tile.cuh"

namespace tilesieve {

// Lives in shared memory. A visit's V is known by its step.
template <int kValueSize, int kStages, int kWarps>
struct Transposer {
  static constexpr int kKeys = 128;

  SharedTile<kValueSize, kKeys / 2> stages[kStages];
  Ring<kStages> ring;

  TS_DEVICE void init(int consumer_warps) { ring.init(consumer_warps, kWarps * kWarpArrivals); }
  TS_DEVICE auto& values(uint32_t step) { return stages[step % kStages]; }

  TS_DEVICE void clear_key(uint32_t step, int key) {
    const int byte = key % 8 / 2 * 4 + key % 16 / 8 * 2 + key % 2;
#pragma unroll 1
    for (int channel = 0; channel < kValueSize; ++channel)
      reinterpret_cast<char*>(&values(step).chunk(channel, key / 16 * kChunkColumns))[byte] = 0;
  }

  TS_DEVICE void run(auto& feed, int warp) {
    uint32_t step = 0;
    feed.scheduler.template follow<false>(1, [&](const auto&... /*visit*/) {
      Barrier& filled = ring.acquire(step, "a free stage for transposed values");
      feed.value_ring.wait(step, "values to transpose");
#pragma unroll 1
      for (int first = 0; first < kKeys; first += kWarps * kWarpSize)
        transpose(feed.values(step), values(step), first + warp * kWarpSize);
      feed.value_ring.release(step++);
      fence_for_async_readers();
      filled.arrive_as_warp();
    });
  }

 private:
  // Of 32 keys, 16 channels at a time. A transposing load gives a lane two channels of two keys from each
  // eight. Half the lanes put the odd channel first, so that each matrix's rows fall in different banks.
  TS_DEVICE static void transpose(auto& source, auto& target, int first_key) {
    constexpr int kRuns = kValueSize / 16;
    const uint32_t lane = unhoisted_lane_index();
    const uint32_t first = lane < 16 ? 0x6420 : 0x7531;
    const uint32_t second = first ^ 0x1111;
    auto* to = &target.chunk(lane % 8 * 2 + (lane % 8 / 4 ^ lane / 8 % 2), (first_key + lane / 16 * 16) / 2);
    constexpr int kBatch = kRuns % 4 == 0 ? 4 : 2;
#pragma unroll
    for (int batch = 0; batch < kRuns; batch += kBatch) {
      uint32_t words[kBatch][4];
#pragma unroll
      for (int run = 0; run < kBatch; ++run) {
        auto& [a, b, c, d] = words[run];
        cute::SM75_U16x8_LDSM_T::copy(source.chunk(first_key + lane, (batch + run) * kChunkColumns), a, b, c, d);
      }
#pragma unroll
      for (int run = 0; run < kBatch; ++run) {
        const auto& [a, b, c, d] = words[run];
        cute::SM90_U32x4_STSM_N::copy(__byte_perm(a, b, first), __byte_perm(a, b, second),
                                      __byte_perm(c, d, first), __byte_perm(c, d, second),
                                      to[(batch + run) * 16 * kSlabChunks]);
      }
    }
  }
};

}  // namespace tilesieve
