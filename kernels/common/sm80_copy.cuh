// A warp's moves of rows between global and shared memory. Each lane names one row's token, so rows may lie
// anywhere; -1 loads zeros and stores nothing.
#pragma once

#include "common/accumulator.cuh"
#include "common/numbers.cuh"
#include "common/rows.h"

namespace tilesieve {

// Fills with zeros unless `wanted`. Two bytes are too few to copy asynchronously.
template <int kBytes>
TS_DEVICE void start_copy(void* to, const void* from, bool wanted) {
  if constexpr (kBytes == 16) {
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(
                     shared_address(to)),
                 "l"(from), "r"(int{wanted})
                 : "memory");
  } else if constexpr (kBytes >= 4) {
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, p; }" ::"r"(
                     shared_address(to)),
                 "l"(from), "r"(int{wanted}), "n"(kBytes)
                 : "memory");
  } else {
    *static_cast<uint16_t*>(to) = wanted ? __ldg(static_cast<const uint16_t*>(from)) : 0;
  }
}

// This thread's, that is.
TS_DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Rows move in pieces of kBytes. Pieces of one element follow any strides; larger ones need aligned,
// contiguous channels, in a number that they divide, and a token stride below 2^32.
template <class Element, int kBytes>
struct RowMover {
  static constexpr int kPieceColumns = kBytes / sizeof(Element);

  struct alignas(kBytes) Piece {
    Element values[kPieceColumns];
  };

  TS_DEVICE static Piece* piece(const HeadRows& rows, int token, int column) {
    if constexpr (kPieceColumns == 1)
      return reinterpret_cast<Piece*>(rows.data + column * rows.channel_stride + token * rows.token_stride);
    const uint64_t offset = uint64_t{static_cast<uint32_t>(token)} * static_cast<uint32_t>(rows.token_stride);
    return reinterpret_cast<Piece*>(rows.data + column * sizeof(Element) + offset);
  }

  // Into kColumns of each Row's `values`, from kFirstColumn on.
  template <int kRows, int kColumns, int kFirstColumn = 0, class Row>
  TS_DEVICE static void start_loading(Row* rows, const HeadRows& source, int lane_token) {
    for_each_piece<kRows, kColumns>(lane_token, [&](int row, int token, int column) {
      start_copy<kBytes>(&rows[row].values[kFirstColumn + column], piece(source, token, column),
                         token >= 0 && column < source.size);
    });
  }

  // By way of `through`, which is this warp's alone.
  template <int kTiles, int kColumns, class Row>
  TS_DEVICE static void store(Accumulator<kColumns> (&sums)[kTiles], Row* through,
                              const HeadRows& destination, int lane_token) {
    __syncwarp();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      sums[tile].for_each([&](float& value, int row, int column) {
        if (column % 2 != 0) return;
        Row& home = through[tile * kWarpRows + sums[tile].row_in_warp(row)];
        store_pair(&home.values[sums[tile].first_column() + sums[tile].column_offset(column)], value,
                   sums[tile](row, column + 1));
      });
    }
    __syncwarp();
    for_each_piece<kTiles * kWarpRows, kColumns>(lane_token, [&](int row, int token, int column) {
      if (token < 0 || column >= destination.size) return;
      *piece(destination, token, column) = reinterpret_cast<const Piece&>(through[row].values[column]);
    });
  }

 private:
  TS_DEVICE static void store_pair(Element* first, float low, float high) {
    if constexpr (sizeof(Element) == 2) {
      *reinterpret_cast<uint32_t*>(first) = pack_pair<Element>(low, high);
    } else {
      *reinterpret_cast<float2*>(first) = {low, high};
    }
  }

  template <int kRows, int kColumns, class Move>
  TS_DEVICE static void for_each_piece(int lane_token, Move move) {
    constexpr uint32_t kRowPieces = kColumns / kPieceColumns;
    // Lanes keep their columns from one round to the next, so that addresses differ by constants.
    constexpr uint32_t kRowLanes = lesser<uint32_t>(kRowPieces & -kRowPieces, kWarpSize);
    constexpr uint32_t kRowsAtOnce = kWarpSize / kRowLanes;
    constexpr int kRoundsUnrolled = greater<int>(16 * kRowLanes / kRowPieces, 1);
    static_assert(kRows <= kWarpSize && kRows % kRowsAtOnce == 0,
                  "a lane names a row, and all lanes take part");
    const uint32_t lane = unhoisted_lane_index();
#pragma unroll kRoundsUnrolled
    for (int first_row = 0; first_row < kRows; first_row += kRowsAtOnce) {
      const int row = first_row + lane / kRowLanes;
      const int token = __shfl_sync(kAllLanes, lane_token, row);
#pragma unroll 16
      for (int first = 0; first < kRowPieces; first += kRowLanes)
        move(row, token, (first + lane % kRowLanes) * kPieceColumns);
    }
  }
};

}  // namespace tilesieve
