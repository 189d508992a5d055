// A warp's moves of rows between global and shared memory. Each lane names one row's token, so rows may lie
// anywhere; -1 loads zeros and stores nothing.
#pragma once

#include "common/accumulator.cuh"
#include "common/numbers.cuh"
#include "common/rows.h"
#include "common/sm80_async.cuh"
#include "common/sm80_rows.cuh"

namespace tilesieve {

// Rows move in pieces of kBytes. Pieces of one element follow any strides; larger ones need aligned,
// contiguous channels, in a number that they divide, and a token stride below 2^32.
template <class Element, int kBytes>
struct RowMover {
  static constexpr int kPieceColumns = kBytes / sizeof(Element);

  // Pairs of 16-bit elements stay packed.
  struct alignas(kBytes) Piece {
    cuda::std::conditional_t<sizeof(Element) == 2 && kBytes >= 4, uint32_t, Element>
        words[ceil_div(kBytes, 4)];
  };

  // A lane's view of the rows. It costs one instruction to reach another token, and none for another piece.
  TS_DEVICE static HeadRows from_column(HeadRows rows, uint32_t column) {
    if constexpr (kPieceColumns > 1) rows.channel_stride = sizeof(Element);
    rows = rows.from_channel(column);
    rows.data = opaque(rows.data);
    __builtin_assume(__isGlobal(rows.data));
    return rows;
  }

  TS_DEVICE static Piece* piece(const HeadRows& rows, int token, int column) {
    if constexpr (kPieceColumns == 1)
      return reinterpret_cast<Piece*>(rows.data + column * rows.channel_stride + token * rows.token_stride);
    const uint64_t offset = uint64_t{static_cast<uint32_t>(token)} * static_cast<uint32_t>(rows.token_stride);
    return reinterpret_cast<Piece*>(rows.data + offset + column * sizeof(Element));
  }

  TS_DEVICE static Piece load(const HeadRows& rows, int token, int column, bool exists) {
    return exists ? *piece(rows, token, column) : Piece{};
  }

  TS_DEVICE static float dot(const Piece& left, const Piece& right) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < ceil_div(kBytes, 4); ++i) {
      if constexpr (sizeof(left.words[i]) == sizeof(Element)) {
        sum = fmaf(float{left.words[i]}, float{right.words[i]}, sum);
      } else {
        const float2 a = unpack_pair<Element>(left.words[i]);
        const float2 b = unpack_pair<Element>(right.words[i]);
        sum = fmaf(a.y, b.y, fmaf(a.x, b.x, sum));
      }
    }
    return sum;
  }

  template <int kRows, int kColumns>
  TS_DEVICE static void start_loading(SharedRows<Element, kColumns> rows, const HeadRows& source,
                                      int lane_token) {
    for_each_piece<kRows>(rows, source, lane_token, [](uint32_t shared, const Piece* global, bool exists) {
      start_copy<kBytes>(shared, global, exists);
    });
  }

  // Overwrites rows that only this warp may still be reading.
  template <int kTiles, int kColumns>
  TS_DEVICE static void put(Accumulator<kColumns> (&sums)[kTiles], SharedRows<Element, kColumns> rows) {
    using Layout = Accumulator<kColumns>;
    const auto place = rows.at(Layout::row_in_warp(0), Layout::first_column());
    __syncwarp();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      sums[tile].for_each([&](float& value, int row, int column) {
        if (column % 2 != 0) return;
        const auto pair = pair_of(value, sums[tile](row, column + 1));
        place.template get<decltype(pair_of(0, 0))>(tile * kWarpRows + 8 * row,
                                                    Layout::column_offset(column)) = pair;
      });
    }
  }

  // By way of the shared memory at `through`, which is this warp's alone.
  template <int kTiles, int kColumns>
  TS_DEVICE static void store(Accumulator<kColumns> (&sums)[kTiles], uint32_t through,
                              const HeadRows& destination, int lane_token) {
    const SharedRows<Element, kColumns> rows = {through};
    put(sums, rows);
    __syncwarp();
    for_each_piece<kTiles * kWarpRows>(
        rows, destination, lane_token, [](uint32_t shared, Piece* global, bool exists) {
          if (exists) *global = *static_cast<const Piece*>(__cvta_shared_to_generic(shared));
        });
    __syncwarp();
  }

 private:
  TS_DEVICE static auto pair_of(float low, float high) {
    if constexpr (sizeof(Element) == 2) {
      return pack_pair<Element>(low, high);
    } else {
      return float2{low, high};
    }
  }

  template <int kRows, class Rows, class Move>
  TS_DEVICE static void for_each_piece(Rows shared, const HeadRows& global, int lane_token, Move move) {
    constexpr uint32_t kRowLanes = lesser<uint32_t>(Rows::kPermutedBytes / kBytes, kWarpSize);
    constexpr uint32_t kColumnsAtOnce = kRowLanes * kPieceColumns;
    constexpr uint32_t kRowsAtOnce = kWarpSize / kRowLanes;
    constexpr int kRoundsUnrolled = greater<int>(16 * kColumnsAtOnce / Rows::kColumns, 1);
    static_assert(kRows <= kWarpSize && kRows % kRowsAtOnce == 0,
                  "a lane names a row, and all lanes take part");
    const uint32_t lane = unhoisted(threadIdx.x) & (kWarpSize - 1);
    const uint32_t lane_column = lane % kRowLanes * kPieceColumns;
    const HeadRows own = from_column(global, lane_column);
#pragma unroll kRoundsUnrolled
    for (uint32_t row = 0; row < kRows; row += kRowsAtOnce) {
      const int token = __shfl_sync(kAllLanes, lane_token, row + lane / kRowLanes);
      const auto place = shared.at(row % 8 + lane / kRowLanes, lane_column);
#pragma unroll 16
      for (int column = 0; column < Rows::kColumns; column += kColumnsAtOnce)
        move(place.moved(row / 8 * 8, column), piece(own, token, column), token >= 0 && column < own.size);
    }
  }
};

}  // namespace tilesieve
