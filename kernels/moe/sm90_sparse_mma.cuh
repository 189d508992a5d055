// wgmma.mma_async.sp: a band of weights in registers times a block of tokens in shared memory.
#pragma once

#include <cuda/std/utility>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma_sparse.hpp>
#include <cute/arch/mma_sm90_gmma_sparse_ext.hpp>

#include "moe/dequantize.cuh"

namespace tilesieve::moe {

namespace gmma = cute::SM90::GMMA;

template <int kWidth, gmma::SparseSel kSelector>
struct SparseAtom;

#define TS_SPARSE_ATOM(width)                              \
  template <gmma::SparseSel kSelector>                     \
  struct SparseAtom<width, kSelector>                      \
      : gmma::SPARSE::GMMA_64x##width##x32_F32BF16BF16_RS< \
            gmma::Major::K, gmma::Major::K, gmma::ScaleIn::One, gmma::ScaleIn::One, kSelector> {};
#define TS_SPARSE_ATOMS(a, b, c, d) TS_SPARSE_ATOM(a) TS_SPARSE_ATOM(b) TS_SPARSE_ATOM(c) TS_SPARSE_ATOM(d)
TS_SPARSE_ATOMS(8, 16, 24, 32)
TS_SPARSE_ATOMS(40, 48, 56, 64)
TS_SPARSE_ATOMS(80, 96, 112, 128)
TS_SPARSE_ATOMS(144, 160, 176, 192)
#undef TS_SPARSE_ATOMS
#undef TS_SPARSE_ATOM

// The descriptor of one block's columns, over as many groups as the instruction is wide.
TS_DEVICE uint64_t describe_block(const TokenGroup* groups, int block) {
  constexpr int kUnit = 16;  // bytes
  cute::GmmaDescriptor descriptor;
  descriptor.bitfield.leading_byte_offset_ = 1;
  descriptor.bitfield.stride_byte_offset_ = sizeof(TokenGroup) / kUnit;
  descriptor.bitfield.layout_type_ = static_cast<uint8_t>(gmma::LayoutType::B128);
  const uint32_t offset = block / 2 * sizeof(TokenGroup) / 2 / kUnit + block % 2 * 4;
  const uint32_t low = descriptor.reg32_[0] | (shared_address(groups) & 0x3ffff) / kUnit;
  return uint64_t{descriptor.reg32_[1]} << 32 | (low + offset);
}

// Starts sums += weights * tokens for the first kWidth tokens.
template <int kWidth>
TS_DEVICE void start_sparse_product(float* sums, const SparseFragment& weights, const TokenGroup* tokens,
                                    int block) {
  const auto& [a, b, c, d] = weights.pairs;
  const uint32_t metadata = weights.metadata;
  const uint64_t descriptor = describe_block(tokens, block);
  [&]<cuda::std::size_t... kIndex>(cuda::std::index_sequence<kIndex...>) {
    if (block % 2 == 0) {
      SparseAtom<kWidth, gmma::SparseSel::Zero>::fma(a, b, c, d, descriptor, sums[kIndex]..., metadata);
    } else {
      SparseAtom<kWidth, gmma::SparseSel::One>::fma(a, b, c, d, descriptor, sums[kIndex]..., metadata);
    }
  }(cuda::std::make_index_sequence<kWidth / 2>{});
}

// The compiler may not move reads or writes of these registers across this point.
template <int kCount, class Register>
TS_DEVICE void pin(Register* registers) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(registers[i]);
}

}  // namespace tilesieve::moe
