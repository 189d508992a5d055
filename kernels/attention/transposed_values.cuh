// An e4m3 product wants V with its keys along the rows. Every 16 keys are also put in the order in which a
// thread holds their weights, which spares the attention kernel all shuffles.
#pragma once

#include "attention/pass_params.h"
#include "common/sm90_tile.cuh"

namespace tilesieve {

// A tile of V, with a row for each channel.
template <int kChannels>
struct TransposedValues : SharedTile<kChannels, kTransposedKeys / 2> {
  TS_DEVICE void clear_key(int key) {
    const int byte = key % 8 / 2 * 4 + key % 16 / 8 * 2 + key % 2;
#pragma unroll 1
    for (int channel = 0; channel < kChannels; ++channel)
      reinterpret_cast<char*>(&this->chunk(channel, key / 16 * kChunkColumns))[byte] = 0;
  }

  // A warp takes 32 keys, 16 channels at a time. A transposing load gives a lane two channels of two keys
  // from each eight. Half the lanes put the odd channel first, so that each matrix's rows fall in different
  // banks.
  TS_DEVICE void take_keys(auto& source, uint32_t first_key) {
    constexpr int kRuns = kChannels / 16;
    constexpr int kRunsAtOnce = kRuns % 4 == 0 ? 4 : 2;  // what a producer warp has registers for
    const uint32_t lane = lane_index();
    const uint32_t first = lane < 16 ? 0x6420 : 0x7531;
    const uint32_t second = first ^ 0x1111;
    auto* to = &this->chunk(lane % 8 * 2 + (lane % 8 / 4 ^ lane / 8 % 2),
                            (first_key % kTransposedKeys | lane & 16) / 2);
#pragma unroll
    for (int first_run = 0; first_run < kRuns; first_run += kRunsAtOnce) {
      uint32_t words[kRunsAtOnce][4];
#pragma unroll
      for (int run = 0; run < kRunsAtOnce; ++run) {
        auto& [a, b, c, d] = words[run];
        const auto* from = &source.chunk(lane, (first_run + run) * kChunkColumns);
        cute::SM75_U16x8_LDSM_T::copy(from[first_key * kSlabChunks], a, b, c, d);
      }
#pragma unroll
      for (int run = 0; run < kRunsAtOnce; ++run) {
        const auto& [a, b, c, d] = words[run];
        cute::SM90_U32x4_STSM_N::copy(__byte_perm(a, b, first), __byte_perm(a, b, second),
                                      __byte_perm(c, d, first), __byte_perm(c, d, second),
                                      to[(first_run + run) * 16 * kSlabChunks]);
      }
    }
  }
};

}  // namespace tilesieve
