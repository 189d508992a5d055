// From a step of packed weights in shared memory to the sparse instruction's left operand in registers.
#pragma once

#include "common/numbers.cuh"
#include "common/warp.cuh"
#include "moe/tile_shape.h"

namespace tilesieve::moe {

// The survivors among one block's 32 columns, for a warp's 16 rows.
struct SparseFragment {
  uint32_t pairs[4];
  uint32_t metadata;  // of two blocks: the instruction's selector is block % 2
};

// Where in each plane a lane finds its share of a strip, in bytes. Kept in registers, however short they are:
// working these out again would delay every step.
struct LanePlace {
  uint32_t codes;
  uint32_t positions;
  uint32_t scales;

  TS_DEVICE explicit LanePlace(int strip) {
    const uint32_t slot = strip * kWarpSize + lane_index();
    codes = pinned(slot * sizeof(uint4));
    positions = pinned(slot / 2 * sizeof(uint2));
    scales = pinned(slot / kBlockOctets * sizeof(uint2));
  }

  TS_DEVICE static uint32_t pinned(uint32_t value) { return __shfl_sync(kAllLanes, value, lane_index()); }
};

// One lane's share of the strip that is some bands below its place.
class PackedStrip {
 public:
  PackedStrip() = default;

  TS_DEVICE PackedStrip(uint4 codes, uint2 positions, uint2 scales)
      : codes_{codes.x, codes.y, codes.z, codes.w},
        positions_{positions.x, positions.y},
        scales_{scales.x, scales.y} {}

  template <int kWidth>
  TS_DEVICE PackedStrip(const Stage<kWidth>& stage, const LanePlace& place, int bands) {
    const auto load = [&]<class Words>(Words& words, const auto& plane, uint32_t offset) {
      const auto* first = reinterpret_cast<const char*>(plane.words[bands * kBandStrips]);
      words = *reinterpret_cast<const Words*>(first + offset);
    };
    load(reinterpret_cast<uint4&>(codes_), stage.codes, place.codes);
    load(reinterpret_cast<uint2&>(positions_), stage.positions, place.positions);
    load(reinterpret_cast<uint2&>(scales_), stage.scales, place.scales);
  }

  // Exact, but short by kWeightShortfall.
  TS_DEVICE SparseFragment fragment(int block) const {
    const uint32_t scale_bits = scale_pair(scales_[block / 2], block);
    const auto scales = reinterpret_cast<const __nv_bfloat162&>(scale_bits);
    SparseFragment fragment = {.metadata = positions_[block / 2]};
#pragma unroll
    for (int field = 0; field < 4; ++field) {
      const uint32_t code_bits = code_field(codes_[block], field);
      const __nv_bfloat162 scale = field % 2 == 0 ? __low2bfloat162(scales) : __high2bfloat162(scales);
      const __nv_bfloat162 weights = __hmul2_rn(reinterpret_cast<const __nv_bfloat162&>(code_bits), scale);
      fragment.pairs[field] = reinterpret_cast<const uint32_t&>(weights);
    }
    return fragment;
  }

 private:
  alignas(16) uint32_t codes_[kStepBlocks];
  alignas(8) uint32_t positions_[kStepBlocks / 2];
  alignas(8) uint32_t scales_[kStepBlocks / 2];
};

}  // namespace tilesieve::moe
