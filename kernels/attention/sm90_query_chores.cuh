// The memory-bound ends of the backward pass. Two spare warps of each block do them while the tensor cores work:
// one opens a query tile shortly before its first visit, and one closes it after its last. So they cost no
// launches of their own, and the sums of dQ are born and die in L2 wherever the mask is short.
#pragma once

#include "attention/sm90_params.h"
#include "common/sm90_copy.cuh"

namespace tilesieve {

// One warp's 16 queries by 64 channels of dQ in float32, as it lies in shared memory and in the scratch. The
// swizzle lets the writer store registers without bank conflicts, and the reader gather eight adjacent channels.
struct DqPiece {
  static constexpr int kChannels = 64;
  static constexpr int kChunks = kChannels / 8;

  float4 quads[kWarpSize][kChunks];

  // A lane's two rows by two columns of an eight-channel chunk.
  TS_DEVICE float4& quad(uint32_t lane, uint32_t chunk) { return quads[lane][(chunk ^ lane) % kChunks]; }

  TS_DEVICE void store(const Accumulator<kChannels>& d_q) {
    const int lane = unhoisted_lane_index();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const float* values = d_q.values + 4 * chunk;
      quad(lane, chunk) = {values[0], values[1], values[2], values[3]};
    }
  }
};

// Whole warps call the methods.
template <class Element, int kHeadSize, class Mask>
class QueryChores {
 public:
  static constexpr int kQueryTile = Mask::kQueryTile;
  static constexpr int kPieces = kQueryTile / kWarpRows * (kHeadSize / DqPiece::kChannels);

  TS_DEVICE static int first_query(uint32_t piece) { return piece * kWarpRows % kQueryTile; }
  TS_DEVICE static int first_channel(uint32_t piece) { return piece * kWarpRows / kQueryTile * DqPiece::kChannels; }

  TS_DEVICE explicit QueryChores(const BackwardParams& params) : params_(params) {}

  TS_DEVICE DqPiece* sums(int index) const {
    return static_cast<DqPiece*>(params_.scratch.dq_sums) + int64_t{index} * kPieces;
  }

  // Lets the openers go as far as `last_tile` of a stream, and some way beyond for the items to come.
  TS_DEVICE void want(int stream, int last_tile, int span) const {
    const int64_t position = streams().position({stream, last_tile}, params_.scratch.tiles);
    const int64_t chores = (position + 1 + int64_t{2} * span * streams().per_section) * streams().heads;
    const int wanted = lesser<int64_t>(chores + kLeadPerBlock * gridDim.x, kIntMax);
    if (lane_index() == 0) atomicMax(&params_.progress->wanted, wanted);
  }

  TS_DEVICE void want_all() const {
    if (lane_index() == 0) atomicMax(&params_.progress->wanted, kIntMax);
  }

  // Any lanes may call this, each for its own tile.
  TS_DEVICE void await_open(int index) const { await_at_least(params_.opened + index, 1, "a query tile's opening"); }

  // Each consumer warp calls this once its additions for an item have been delivered.
  TS_DEVICE void report_done(int stream, int key_tile) const {
    if (elected()) atomicAdd(warps_done(stream, key_tile), 1);
    __syncwarp();
  }

  // Writes each tile's RowTerms and zeroes its sums.
  TS_DEVICE void run_opener() const {
    for (int ticket; (ticket = draw_ticket(&params_.progress->next_to_open)) < count();) {
      await_at_least(&params_.progress->wanted, ticket + 1, "a call for query tiles");
      const Chore chore = read(ticket);
      const TileOrigin origin = {queries(chore).origin(chore.tile), chore.head, chore.batch};
      if (elected()) {
        prefetch_tile_to_l2<kHeadSize>(params_.out, origin);
        prefetch_tile_to_l2<kHeadSize>(params_.d_out, origin);
      }
      auto* quads = reinterpret_cast<float4*>(sums(index(chore))) + lane_index();
#pragma unroll 16
      for (int i = 0; i < kQueryTile * kHeadSize / 4; i += kWarpSize) __stcg(quads + i, float4{});
#pragma unroll 1
      for (int first = 0; first < kQueryTile; first += kWarpSize) write_row_terms(chore, first);

      cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
      __syncwarp();
      if (lane_index() == 0) publish(params_.opened + index(chore), 1);
    }
  }

  // Scales and rounds each tile's sums into dQ, once every key tile that it sees is done.
  TS_DEVICE void run_closer() const {
    for (int ticket; (ticket = draw_ticket(&params_.progress->next_to_close)) < count();) {
      const Chore chore = read(ticket);
      await_open(index(chore));
      const auto key_tiles = Mask(params_.mask, chore.batch, chore.head).key_tiles(chore.tile);
      for (int i = lane_index(); i < key_tiles.size(); i += kWarpSize) {
        await_at_least(warps_done(chore.stream, key_tiles[i]), kPieces, "a key tile's share of dQ");
      }
      __syncwarp();
#pragma unroll 1
      for (int half = 0; half < 2 * kPieces; ++half) write_d_q(chore, half / 2, half % 2);
    }
  }

 private:
  // Enough to cover the time that an opening takes, and little enough to stay in L2.
#ifndef X_LEAD
#define X_LEAD 2
#endif
  static constexpr int kLeadPerBlock = X_LEAD;

  struct Chore {
    int stream;
    int batch;
    int head;
    int tile;
  };

  TS_DEVICE const Streams& streams() const { return params_.schedule.streams; }
  TS_DEVICE int count() const { return streams().count * streams().heads * params_.scratch.tiles; }
  TS_DEVICE int index(Chore chore) const { return params_.scratch.index(chore.batch, chore.head, chore.tile); }
  TS_DEVICE auto queries(Chore chore) const { return Mask(params_.mask, chore.batch, chore.head).queries(); }
  TS_DEVICE int* warps_done(int stream, int key_tile) const {
    return params_.warps_done + (stream * params_.schedule.tiles + key_tile);
  }

  // Chores follow the sections of the schedule.
  TS_DEVICE Chore read(int ticket) const {
    const auto [stream, tile] = streams().place(ticket / streams().heads, params_.scratch.tiles);
    return {stream, streams().batch(stream), streams().first_head(stream) + ticket % streams().heads, tile};
  }

  // For 32 rows. In each round a group of lanes shares a row, and its lane numbered like the round keeps the sum.
  TS_DEVICE void write_row_terms(Chore chore, int first_slot) const {
    constexpr int kRowLanes = kHeadSize / 16;
    constexpr int kRowsAtOnce = kWarpSize / kRowLanes;
    const int part = lane_index() % kRowLanes;
    first_slot += lane_index() / kRowLanes;

    float delta = 0;
#pragma unroll 1
    for (int round = 0; round < kRowLanes; ++round) {
      const int token = greater(queries(chore).token(chore.tile, first_slot + round * kRowsAtOnce), 0);
      const auto* out = reinterpret_cast<const uint4*>(params_.out_rows.row(chore.batch, token, chore.head)) + part;
      const auto* d_out = reinterpret_cast<const uint4*>(params_.d_out_rows.row(chore.batch, token, chore.head)) + part;
      const uint4 chunks[] = {__ldcs(out), __ldcg(d_out), __ldcs(out + kRowLanes), __ldcg(d_out + kRowLanes)};
      const float sum = lane_sum<kRowLanes>(dot<Element>(chunks[0], chunks[1]) + dot<Element>(chunks[2], chunks[3]));
      if (round == part) delta = sum;
    }

    const int slot = first_slot + part * kRowsAtOnce;
    const int token = queries(chore).token(chore.tile, slot);
    const float lse = token < 0 ? -kInfinity : params_.lse.at(chore.batch, chore.head, token);
    if (token >= 0 && params_.d_lse.data != nullptr) delta -= params_.d_lse.at(chore.batch, chore.head, token);
    RowTerms<kQueryTile>& terms = params_.scratch.terms<kQueryTile>(index(chore));
    terms.lse2[slot] = lse == -kInfinity ? kInfinity : lse * kLog2E;
    terms.delta[slot] = lse == -kInfinity ? 0 : delta;
  }

  // Each lane takes one chunk of two rows from the four lanes that computed it.
  TS_DEVICE void write_d_q(Chore chore, int piece, int half) const {
    const int chunk = lane_index() % DqPiece::kChunks;
    const int row = half * 4 + lane_index() / DqPiece::kChunks;
    DqPiece& source = sums(index(chore))[piece];
    uint32_t rows[2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 quad = __ldcg(&source.quad(4 * row + i, chunk));
      rows[0][i] = pack_pair<Element>(quad.x * params_.scale, quad.y * params_.scale);
      rows[1][i] = pack_pair<Element>(quad.z * params_.scale, quad.w * params_.scale);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = queries(chore).token(chore.tile, first_query(piece) + row + 8 * i);
      if (token < 0) continue;
      auto* chunks = reinterpret_cast<uint4*>(params_.d_q_rows.row(chore.batch, token, chore.head) + first_channel(piece));
      __stcs(chunks + chunk, uint4{rows[i][0], rows[i][1], rows[i][2], rows[i][3]});
    }
#ifndef X_NODISCARD
    // The sums are dead, so L2 need not write them back.
    __syncwarp();
    if (lane_index() < kWarpSize / 2) {
      asm volatile("discard.global.L2 [%0], 128;" ::"l"(source.quads[half * 16 + lane_index()]) : "memory");
    }
#endif
  }

  const BackwardParams& params_;
};

}  // namespace tilesieve
