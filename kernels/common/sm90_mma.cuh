// Asynchronous matrix products of one warpgroup: 64 rows by the accumulator's columns.
#pragma once

#include <cuda/std/utility>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>

#include "common/sm90_tile.cuh"

namespace tilesieve {

using Major = cute::SM90::GMMA::Major;

// A wgmma operand in a SharedTile. Under Major::K the product sums over the tile's columns, else over its
// rows.
template <class Tile, Major kMajor>
class SharedOperand {
 public:
  static constexpr Major kOrder = kMajor;
  static constexpr int kBlocks = (kMajor == Major::K ? Tile::kColumns : Tile::kRows) / 16;

  TS_DEVICE explicit SharedOperand(const cute::uint128_t* first) {
    cute::GmmaDescriptor descriptor;
    descriptor.bitfield.leading_byte_offset_ = kMajor == Major::K ? 1 : kSlabUnits;
    descriptor.bitfield.stride_byte_offset_ = 8 * kRowUnits;
    descriptor.bitfield.layout_type_ = static_cast<uint8_t>(cute::SM90::GMMA::LayoutType::B128);
    low_ = descriptor.reg32_[0] | (cute::cast_smem_ptr_to_uint(first) & 0x3ffff) >> 4;
    high_ = descriptor.reg32_[1];
  }

  // The descriptor of the 16 terms numbered `index`.
  TS_DEVICE uint64_t block(int index) const {
    const uint32_t offset =
        kMajor == Major::K ? index / 4 * kSlabUnits + index % 4 * 2 : index * 16 * kRowUnits;
    return uint64_t{high_} << 32 | (low_ + offset);
  }

  TS_DEVICE SharedOperand from_block(int index) const {
    SharedOperand rest = *this;
    rest.low_ = static_cast<uint32_t>(block(index));
    return rest;
  }

 private:
  // Descriptors count 16-byte units.
  static constexpr int kRowUnits = kSlabChunks;
  static constexpr int kSlabUnits = Tile::kRows * kRowUnits;

  uint32_t low_;
  uint32_t high_;
};

// Each result is a dot product with one of the tile's rows from `first`, a multiple of 8.
template <class Tile>
TS_DEVICE auto rows_of(const Tile& tile, int first = 0) {
  return SharedOperand<Tile, Major::K>(tile.slabs[0][first]);
}

// Each result is a dot product with one of the tile's columns from `first`: a multiple of 64, or of 32 for a
// product that narrow. Its terms start at `first_row`, a multiple of 8.
template <class Tile>
TS_DEVICE auto columns_of(const Tile& tile, uint32_t first = 0, int first_row = 0) {
  return SharedOperand<Tile, Major::MN>(tile.slabs[first / kSlabColumns][first_row] +
                                        first % kSlabColumns / kChunkColumns);
}

template <class Element, int kColumns>
struct MmaAtoms;

#define TS_MMA_ATOMS(Element, columns, types)                                            \
  template <>                                                                            \
  struct MmaAtoms<Element, columns> {                                                    \
    template <Major kA, Major kB>                                                        \
    using Shared = cute::SM90::GMMA::MMA_64x##columns##x16_##types##_SS<kA, kB>;         \
    template <Major kB>                                                                  \
    using Register = cute::SM90::GMMA::MMA_64x##columns##x16_##types##_RS<Major::K, kB>; \
  };
#define TS_MMA_WIDTH(columns) \
  TS_MMA_ATOMS(Float16, columns, F32F16F16) TS_MMA_ATOMS(BFloat16, columns, F32BF16BF16)
TS_MMA_WIDTH(32)
TS_MMA_WIDTH(64)
TS_MMA_WIDTH(96)
TS_MMA_WIDTH(128)
TS_MMA_WIDTH(192)
TS_MMA_WIDTH(256)
#ifdef CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // seconds more to compile, so only for the kernels that need
                                              // them
TS_MMA_WIDTH(80)
#endif

// Both operands of an e4m3 product have their terms along their rows.
struct Float8;

TS_DEVICE uint32_t pack_e4m3(float4 values) {
  uint32_t word;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; "
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w));
  return word;
}

#define TS_FP8_ATOMS(columns)                                                     \
  template <>                                                                     \
  struct MmaAtoms<Float8, columns> {                                              \
    template <Major kA, Major kB>                                                 \
      requires(kA == Major::K && kB == Major::K)                                  \
    using Shared = cute::SM90::GMMA::MMA_64x##columns##x32_F32E4M3E4M3_SS_TN<>;   \
    template <Major kB>                                                           \
      requires(kB == Major::K)                                                    \
    using Register = cute::SM90::GMMA::MMA_64x##columns##x32_F32E4M3E4M3_RS_TN<>; \
  };
TS_FP8_ATOMS(32)
TS_FP8_ATOMS(64)
TS_FP8_ATOMS(96)
TS_FP8_ATOMS(128)
#undef TS_FP8_ATOMS
#undef TS_MMA_WIDTH
#undef TS_MMA_ATOMS

// The compiler may not move reads or writes of these registers across this point.
template <int kColumns>
TS_DEVICE void pin(Accumulator<kColumns>& accumulator) {
  accumulator.for_each([](float& value, int, int) { cute::warpgroup_fence_operand(value); });
}

template <class Element, int kColumns>
TS_DEVICE void pin(Fragment<Element, kColumns>& fragment) {
#pragma unroll
  for (int i = 0; i < fragment.kBlocks * 4; ++i) cute::warpgroup_fence_operand(fragment.blocks[i / 4][i % 4]);
}

template <class Tile, Major kMajor>
TS_DEVICE void pin(SharedOperand<Tile, kMajor>& /*no registers*/) {}

// Must come between the last use of these registers and the products that take them.
template <class... Registers>
TS_DEVICE void hand_over(Registers&... registers) {
  (pin(registers), ...);
  cute::warpgroup_arrive();
}

// Starts c = a b, or c += a b, as one group. `a` is a SharedOperand or a Fragment, and the shorter of the two
// sets the depth.
template <class Element, int kColumns, class A, class B>
TS_DEVICE void issue_product(Accumulator<kColumns>& c, A&& a, B b, bool accumulate = false) {
  using Atoms = MmaAtoms<Element, kColumns>;
  using Left = cuda::std::remove_cvref_t<A>;
  using cute::SM90::GMMA::ScaleOut;
  constexpr bool kFromShared = requires { Left::kOrder; };

  [&]<cuda::std::size_t... kIndex>(cuda::std::index_sequence<kIndex...>) {
#pragma unroll
    for (int i = 0; i < lesser(Left::kBlocks, B::kBlocks); ++i) {
      const ScaleOut keep = accumulate || i > 0 ? ScaleOut::One : ScaleOut::Zero;
      if constexpr (kFromShared) {
        Atoms::template Shared<Left::kOrder, B::kOrder>::fma(a.block(i), b.block(i), c.values[kIndex]...,
                                                             keep);
      } else {
        const uint32_t* left = a.blocks[i];
        Atoms::template Register<B::kOrder>::fma(left[0], left[1], left[2], left[3], b.block(i),
                                                 c.values[kIndex]..., keep);
      }
    }
  }(cuda::std::make_index_sequence<kColumns / 2>{});
  cute::warpgroup_commit_batch();
}

template <class Element, int kColumns, class A, class B>
TS_DEVICE void start_product(Accumulator<kColumns>& c, A&& a, B b, bool accumulate = false) {
  hand_over(a, c);
  issue_product<Element>(c, a, b, accumulate);
}

// Waits for all products but the latest kPending. Name the accumulators that this completes.
template <int kPending, class... Accumulators>
TS_DEVICE void finish_products(Accumulators&... finished) {
  cute::warpgroup_wait<kPending>();
  (pin(finished), ...);
}

}  // namespace tilesieve
