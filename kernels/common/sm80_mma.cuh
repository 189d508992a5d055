// Matrix products of one warp, on mma.sync.
#pragma once

#include "common/accumulator.cuh"
#include "common/numbers.cuh"
#include "common/sm80_rows.cuh"

namespace tilesieve {

// Four matrices of eight rows by 16 bytes. Each lane names one of the rows.
template <bool kTransposed = false>
TS_DEVICE uint4 load_matrices(uint32_t row) {
  uint4 m;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(row)
                 : "memory");
  }
  return m;
}

#define TS_MMA(shape_and_types)                                              \
  asm("mma.sync.aligned." shape_and_types                                    \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))

// c += a b, for 16 rows by 8 columns and 32 bytes of depth.
TS_DEVICE void add_product(Float16, float* c, uint4 a, uint2 b) { TS_MMA("m16n8k16.row.col.f32.f16.f16"); }
TS_DEVICE void add_product(BFloat16, float* c, uint4 a, uint2 b) { TS_MMA("m16n8k16.row.col.f32.bf16.bf16"); }
TS_DEVICE void add_tf32_product(float* c, uint4 a, uint2 b) { TS_MMA("m16n8k8.row.col.f32.tf32.tf32"); }

#undef TS_MMA

// Each float is split into two of 11 bits. The tensor cores round towards zero, so their sums start afresh
// and are added here.
TS_DEVICE void add_product(float, float* c, uint4 a, uint2 b) {
  const auto high = [](uint32_t bits) { return (bits + 0x1000) & 0xffffe000; };
  const auto low = [&](uint32_t bits) {
    return __float_as_uint(__uint_as_float(bits) - __uint_as_float(high(bits)));
  };
  const uint4 a_high = {high(a.x), high(a.y), high(a.z), high(a.w)};
  const uint2 b_high = {high(b.x), high(b.y)};
  float terms[4] = {};
  add_tf32_product(terms, {low(a.x), low(a.y), low(a.z), low(a.w)}, b_high);
  add_tf32_product(terms, a_high, {low(b.x), low(b.y)});
  add_tf32_product(terms, a_high, b_high);
#pragma unroll
  for (int i = 0; i < 4; ++i) c[i] += terms[i];
}

// For 16 columns of each tile.
template <class Element, int kTiles, int kColumns>
TS_DEVICE void add_products(Accumulator<kColumns> (&sums)[kTiles], int first_column, const uint4 (&a)[kTiles],
                            uint4 b) {
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    add_product(Element{}, sums[tile].values + first_column / 2, a[tile], {b.x, b.y});
    add_product(Element{}, sums[tile].values + first_column / 2 + 4, a[tile], {b.z, b.w});
  }
}

// The dot products of 16 kTiles left rows with kColumns right ones.
template <class Element, int kDepth, int kTiles, int kColumns>
TS_DEVICE void multiply_rows(Accumulator<kColumns> (&products)[kTiles], SharedRows<Element, kDepth> left,
                             SharedRows<Element, kDepth> right) {
  constexpr int kChunk = 16 / sizeof(Element);
  constexpr int kUnrolled = sizeof(Element) == 2 ? 16 : 2;
  const uint32_t lane = lane_index();
  const auto left_place = left.at(lane % 16, lane / 16 * kChunk);
  const auto right_place = right.at(lane / 16 * 8 + lane % 8, lane / 8 % 2 * kChunk);
#pragma unroll
  for (auto& tile : products) tile = {};
#pragma unroll kUnrolled
  for (int depth = 0; depth < kDepth; depth += 2 * kChunk) {
    uint4 a[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      a[tile] = load_matrices(left_place.moved(tile * kWarpRows, depth));
#pragma unroll
    for (int column = 0; column < kColumns; column += 16)
      add_products<Element>(products, column, a, load_matrices(right_place.moved(column, depth)));
  }
}

// The dot products, over kDepth rows, of 16 kTiles left columns with kColumns right ones.
template <int kDepth, class Left, class Right, int kTiles, int kColumns>
TS_DEVICE void multiply_columns(Accumulator<kColumns> (&products)[kTiles], Left left, int first_left,
                                Right right, int first_right) {
  using Element = typename Left::Element;
  static_assert(sizeof(Element) == 2, "only such matrices can be loaded transposed");
  const uint32_t lane = lane_index();
  const auto left_place = left.at(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8);
  const auto right_place = right.at(lane % 16, lane / 16 * 8);
#pragma unroll
  for (auto& tile : products) tile = {};
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += 16) {
    uint4 a[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      a[tile] = load_matrices<true>(left_place.moved(depth, first_left + tile * kWarpRows));
#pragma unroll
    for (int column = 0; column < kColumns; column += 16)
      add_products<Element>(products, column, a,
                            load_matrices<true>(right_place.moved(depth, first_right + column)));
  }
}

// Adds kColumns values of each of kRows rows, from `first` on, times the weight in that row's column.
template <class Element, int kRowLength, int kTiles, int kColumns, int kRows>
TS_DEVICE void add_weighted_rows(Accumulator<kColumns> (&sums)[kTiles],
                                 const Accumulator<kRows> (&weights)[kTiles],
                                 SharedRows<Element, kRowLength> rows, int first = 0) {
  constexpr int kRowsAtOnce = 32 / sizeof(Element);
  const uint32_t lane = lane_index();
#pragma unroll
  for (int row = 0; row < kRows; row += kRowsAtOnce) {
    uint4 a[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const float* w = weights[tile].values + row / 2;
      if constexpr (sizeof(Element) == 2) {
        a[tile] = {pack_pair<Element>(w[0], w[1]), pack_pair<Element>(w[2], w[3]),
                   pack_pair<Element>(w[4], w[5]), pack_pair<Element>(w[6], w[7])};
      } else {  // a sum's order is free, so each lane supplies the two terms whose weights it has
        a[tile] = {__float_as_uint(w[0]), __float_as_uint(w[2]), __float_as_uint(w[1]),
                   __float_as_uint(w[3])};
      }
    }
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      uint4 b;
      if constexpr (sizeof(Element) == 2) {
        b = load_matrices<true>(rows.at(lane % 16, lane / 16 * 8).moved(row, first + column));
      } else {
        const auto term = [&](int down, int across) {
          return rows.at(lane % 4 * 2 + down, lane / 4).template get<uint32_t>(row, first + column + across);
        };
        b = {term(0, 0), term(1, 0), term(0, 8), term(1, 8)};
      }
      add_products<Element>(sums, column, a, b);
    }
  }
}

}  // namespace tilesieve
