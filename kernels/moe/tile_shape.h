// The shape of a product kernel, and its stages: one step of a panel and of a tile each, in shared memory.
#pragma once

#include <cuda/std/type_traits>

#include "moe/native_layout.h"

namespace tilesieve::moe {

inline constexpr int kStageAlignment = 1024;  // the period of the 128-byte swizzle
inline constexpr int kStepWeightBytes = sizeof(Codes) + sizeof(Positions) + sizeof(Scales);

template <int kWidth>
struct alignas(kStageAlignment) Stage {
  using Group = TokenGroup;

  Group tokens[kWidth / kGroupRows];
  Codes codes;
  Positions positions;
  Scales scales;
};

template <int kWidth>
struct alignas(kStageAlignment) NativeStage {
  using Group = CodedGroup;

  Group tokens[kWidth / kGroupRows];
  NativeCodes codes;
  NativePositions positions;
  NativeScales scales;
};

// Which instruction multiplies.
enum class Multiplier : cuda::std::uint8_t {
  kSm80,       // mma.sp, in bfloat16
  kSm90,       // wgmma.mma_async.sp, in bfloat16
  kSm100,      // tcgen05.mma.sp, in FP4
  kSm120,      // mma.sp, in FP4
  kSm120Twin,  // that instruction in software
};

// A product kernel's pipeline.
struct TileShape {
  Multiplier multiplier;
  int width;     // the most tokens
  int stages;    // steps in shared memory
  int bands;     // for each warpgroup
  int resident;  // blocks on an SM, where its shared memory allows

  // Weights and tokens are as native_layout.h has them.
  TS_PORTABLE constexpr bool native() const { return multiplier >= Multiplier::kSm100; }

  // Warps of their own drive the copy engine. Else those that multiply also fetch.
  TS_PORTABLE constexpr bool has_fetching_warps() const {
    return multiplier == Multiplier::kSm90 || multiplier == Multiplier::kSm100;
  }

  TS_PORTABLE constexpr int warpgroups() const { return kPanelBands / bands; }

  // Hopper's fetching warps come as a whole warpgroup where the others need its registers.
  TS_PORTABLE constexpr bool lends_registers() const { return multiplier == Multiplier::kSm90 && bands > 1; }

  TS_PORTABLE constexpr int threads() const {
    int warps = warpgroups() * kBandStrips;
    if (has_fetching_warps()) warps += lends_registers() ? kBandStrips : 2;
    if (multiplier == Multiplier::kSm100) ++warps;  // issues the products
    return 32 * warps;
  }

  // The copy engine writes the rows of wide tiles. For a few rows it would take longer to start.
  TS_PORTABLE constexpr bool sends_rows() const { return has_fetching_warps() && width > 64; }

  TS_PORTABLE constexpr int group_bytes() const { return native() ? sizeof(CodedGroup) : sizeof(TokenGroup); }

  TS_PORTABLE constexpr int shared_bytes() const {
    constexpr int kForBarriersAndWorks = 1024;
    const int stage = width / kGroupRows * group_bytes() + kStepWeightBytes;
    return stages * ceil_div(stage, kStageAlignment) * kStageAlignment +
           warpgroups() * width * kBandRows * 2 + kForBarriersAndWorks;
  }
};

// Of a warp's strips, which are a band apart.
template <TileShape kShape>
TS_PORTABLE constexpr int first_strip(int warp) {
  return warp / kBandStrips * kShape.bands * kBandStrips + warp % kBandStrips;
}

template <TileShape kShape>
using StageOf = cuda::std::conditional_t<kShape.native(), NativeStage<kShape.width>, Stage<kShape.width>>;

}  // namespace tilesieve::moe
