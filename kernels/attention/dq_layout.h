// How the backward pass keeps one query tile's float32 sums of dQ.
#pragma once

#include "common/portable.h"

namespace tilesieve {

// dQ is computed transposed, 64 channels to a warpgroup, which lets a query tile be any multiple of 16 high.
// Each of the eight warps owns a piece of 16 channels by kPieceQueries, stored in the order of its registers.
template <int kQueryTile, int kHeadSize>
struct DqLayout {
  static constexpr int kWarps = 8;
  static constexpr int kWarpsAcrossChannels = kHeadSize / 16;
  static constexpr int kPieceQueries = kQueryTile * kWarpsAcrossChannels / kWarps;
  static constexpr int kPieceFloats = 16 * kPieceQueries;
  static constexpr int kTileFloats = kWarps * kPieceFloats;

  TS_PORTABLE static int first_channel(uint32_t warp) { return warp % kWarpsAcrossChannels * 16; }
  TS_PORTABLE static int first_query(uint32_t warp) { return warp / kWarpsAcrossChannels * kPieceQueries; }
};

}  // namespace tilesieve
