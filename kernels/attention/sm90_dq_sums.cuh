// The float32 sums of dQ. A query tile is closed, its sums rounded into dQ, once every key tile that it sees
// is done. Spare warps do that while the tensor cores work on.
#pragma once

#include "attention/sm90_params.h"
#include "common/sm90_copy.cuh"

namespace tilesieve {

// One warp's 16 queries by 64 channels, as it lies in shared memory and in the scratch. The swizzle lets the
// writer store registers without bank conflicts, and the reader gather eight adjacent channels.
struct alignas(128) DqPiece {
  static constexpr int kChunks = kSlabChunks;
  static constexpr int kHalfQuads = kWarpSize / 2 * kChunks;

  float4 quads[kWarpSize][kChunks];

  // A lane's two rows by two columns of an eight-channel chunk.
  TS_DEVICE float4& quad(uint32_t lane, uint32_t chunk) { return quads[lane][(chunk ^ lane) % kChunks]; }

  // From quad(lane, chunk), for a lane that is a multiple of 4, to quad(lane + step, chunk) for a step
  // below 4.
  TS_DEVICE static const float4* of_later_lane(const float4* quad, int step) {
    const uint64_t swizzled = reinterpret_cast<uint64_t>(quad) ^ step * sizeof(float4);
    return reinterpret_cast<const float4*>(swizzled) + step * kChunks;
  }

  TS_DEVICE void store(const Accumulator<kSlabColumns>& d_q) {
    const uint32_t lane = unhoisted_lane_index();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const float* values = d_q.values + 4 * chunk;
      quad(lane, chunk) = {values[0], values[1], values[2], values[3]};
    }
  }
};

// Whole warps call the methods.
template <class Element, int kSlabs, class Mask>
class DqSums {
 public:
  using Params = BackwardParams<typename Mask::Params>;

  static constexpr int kQueryTile = Mask::kQueryTile;
  static constexpr int kPieces = kQueryTile / kWarpRows * kSlabs;

  TS_DEVICE static int first_query(uint32_t piece) { return piece * kWarpRows % kQueryTile; }
  TS_DEVICE static int first_channel(uint32_t piece) { return piece * kWarpRows / kQueryTile * kSlabColumns; }

  TS_DEVICE explicit DqSums(const Params& params) : params_(params) {}

  TS_DEVICE DqPiece* pieces(int scratch_index) const {
    return static_cast<DqPiece*>(params_.scratch.dq_sums) + int64_t{scratch_index} * kPieces;
  }

  // Each consumer warp calls this once its additions for an item have been delivered. They have then taken
  // effect in L2, where closers read them, so the count needs no fence of its own.
  TS_DEVICE void report_done(int stream, int key_tile) const {
    if (elected()) atomicAdd(warps_done(stream, key_tile), 1);
    __syncwarp();
  }

  // Under a very short mask the whole kernel is bound by memory. Spare warps would only get in its way, so
  // the consumers close every tile at the end. A sample of the first stream's key tiles decides.
  TS_DEVICE bool worth_overlapping() const {
    constexpr int kFewestMeanVisits = 8;
    if (params_.schedule.tiles == 0) return true;
    const int key_tile = lane_index() * params_.schedule.tiles / kWarpSize;
    const int visits = Mask(params_.mask, 0, 0).query_tiles(key_tile).size();
    return __reduce_add_sync(kAllLanes, visits) >= kFewestMeanVisits * kWarpSize;
  }

  // Any warp of any block may join in. Tickets follow the sections of the schedule. Each half piece in
  // flight takes 16 registers.
  template <int kHalvesAtOnce>
  TS_DEVICE void close_remaining() const {
    const Streams& streams = params_.schedule.streams;
    const int count = streams.count * streams.heads * params_.scratch.tiles;
    for (int ticket; (ticket = draw_ticket(params_.next_to_close)) < count;) {
      const auto [stream, rank] = streams.place(ticket / streams.heads, params_.scratch.tiles);
      const int batch = streams.batch(stream);
      const int head = streams.first_head(stream) + ticket % streams.heads;
      const Mask mask(params_.mask, batch, head);
      int tile = rank;
      if constexpr (kIsOnGrid<typename Mask::Params>)
        tile = uniform(mask.query_tile_at(rank));  // as the keys go
      const auto key_tiles = mask.key_tiles(tile);
      for (int i = lane_index(); i < key_tiles.size(); i += kWarpSize) {
        await_at_least(warps_done(stream, key_tiles[i]), kPieces, "a key tile's share of dQ");
      }
      __syncwarp();
      close<kHalvesAtOnce>(mask.queries(), batch, head, tile);
    }
  }

 private:
  TS_DEVICE int* warps_done(int stream, int key_tile) const {
    return params_.warps_done + (stream * params_.schedule.tiles + key_tile);
  }

  // Of each half piece, a lane takes one chunk of two rows from the four lanes that computed it.
  template <int kHalvesAtOnce, class Tiling>
  TS_DEVICE void close(Tiling queries, int batch, int head, int tile) const {
    const int chunk = lane_index() % DqPiece::kChunks;
    const int first_row = lane_index() / DqPiece::kChunks;
    DqPiece* sums = pieces(params_.scratch.index(batch, head, tile));

    char* d_q = opaque(params_.d_q.head(batch, head) + chunk * sizeof(uint4));
    const uint32_t token_stride = params_.d_q.token_stride;
    const float4* source = opaque(&sums->quad(4 * first_row, chunk));
#pragma unroll 1
    for (uint32_t first = 0; first < 2 * kPieces; first += kHalvesAtOnce) {
      float4 quads[kHalvesAtOnce][4];
#pragma unroll
      for (int half = 0; half < kHalvesAtOnce; ++half, source += DqPiece::kHalfQuads) {
#pragma unroll
        for (int i = 0; i < 4; ++i) quads[half][i] = __ldcg(DqPiece::of_later_lane(source, i));
      }
      __syncwarp();  // keeps the loads in flight together
#pragma unroll
      for (int i = 0; i < 2 * kHalvesAtOnce; ++i) {
        const uint32_t half = first + i / 2;
        const int row = i % 2;
        const auto pair = [&](int lane) {
          const float4 quad = quads[i / 2][lane];
          const float2 values = row == 0 ? float2{quad.x, quad.y} : float2{quad.z, quad.w};
          return pack_pair<Element>(values.x * params_.scale, values.y * params_.scale);
        };
        const uint4 rounded = {pair(0), pair(1), pair(2), pair(3)};
        const int token = queries.token(tile, first_query(half / 2) + half % 2 * 4 + first_row + row * 8);
        char* destination = d_q + uint64_t{token_stride} * static_cast<uint32_t>(token);
        if (token >= 0 && first_channel(half / 2) + chunk * kChunkColumns < params_.d_heads.size)
          __stcs(reinterpret_cast<uint4*>(destination) + first_channel(half / 2) / kChunkColumns, rounded);
      }
    }

    // The sums are dead, so L2 need not write them back.
    __syncwarp();
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) discard_line_from_l2(sums[piece].quads[lane_index()]);
  }

  const Params& params_;
};

}  // namespace tilesieve
