// sm_120's sparse FP4 instruction in software, so that its kernel can be tested on any GPU.
//
// Where each number lies in the warp's registers comes from CuTe's traits of the instruction alone. Nothing
// here knows how we pack, so a fragment that is loaded wrongly gives a wrong product, as it would in
// hardware.
#pragma once

#include <cute/tensor.hpp>
// The traits need the tensors.
#include <cute/atom/mma_traits_sm120_sparse.hpp>

#include "moe/sm120_fragments.h"

namespace tilesieve::moe {

using Sm120Atom =
    cute::SM120::BLOCKSCALED::SPARSE::SM120_SPARSE_16x8x128_TN_VS<cute::float_e2m1_t, cute::float_e2m1_t,
                                                                  float, cute::float_ue4m3_t, kBlockColumns>;

// `Shuffle` is called as shuffle(lane, pick), by all lanes together, and returns pick(weights, tokens) of
// that lane's fragments.
template <class Shuffle>
class Sm120Twin {
 public:
  TS_PORTABLE explicit Sm120Twin(Shuffle shuffle) : shuffle_(shuffle) {}

  // What the instruction adds to one of a lane's four sums.
  TS_PORTABLE float product(int lane, int sum) const {
    const int place = typename Traits::CLayout{}(lane, sum);
    const int row = place % kRows;
    const int token = place / kRows;
    float total = 0;
#pragma unroll 1
    for (int block = 0; block < kColumns; block += Traits::SFVecSize) {
      float unscaled = 0;  // exact
#pragma unroll 1
      for (int octet = block; octet < block + Traits::SFVecSize; octet += kOctetColumns)
        unscaled += octet_product(row, token, octet);
      total += unscaled * (weight_scale(row, block) * token_scale(token, block));
    }
    return total;
  }

 private:
  using Traits = cute::MMA_Traits<Sm120Atom>;

  static constexpr int kLanes = cute::size(typename Traits::ThrID{});
  static constexpr int kRows = cute::size<0>(typename Traits::Shape_MNK{});
  static constexpr int kTokens = cute::size<1>(typename Traits::Shape_MNK{});
  static constexpr int kColumns = cute::size<2>(typename Traits::Shape_MNK{});

  // Who holds an element of the dense matrix: the first such lane, and which of its values it is.
  struct Holder {
    int lane;
    int value;
  };

  template <class Layout>
  TS_PORTABLE static Holder holder(int element) {
    const int index = cute::right_inverse(Layout{})(element);
    return {index % kLanes, index / kLanes};
  }

  TS_PORTABLE float octet_product(int row, int token, int column) const {
    const auto [lane, value] = holder<typename Traits::ELayout>(row + kRows * column);
    const uint32_t word = shuffle_(lane, [](const auto& weights, const auto&) { return weights.positions; });
    const uint32_t positions = word >> 8 * value / Traits::ValTypeE::sparsity;
    float sum = 0;
#pragma unroll 1
    for (int survivor = 0; survivor < 4; ++survivor) {
      const int pair = static_cast<int>(positions >> survivor / 2 * 2 & 3);
      sum += weight(row, column, survivor) * token_value(token, column + 2 * pair + survivor % 2);
    }
    return sum;
  }

  // One of the four that survive of the octet at `column`.
  TS_PORTABLE float weight(int row, int column, int survivor) const {
    const auto [lane, value] = holder<typename Traits::ALayout>(row + kRows * column);
    const int nibble = 2 * value / Traits::ValTypeA::sparsity + survivor;
    return code(lane, nibble, [](const auto& weights, const auto&) { return +weights.codes; });
  }

  TS_PORTABLE float token_value(int token, int column) const {
    const auto [lane, value] = holder<typename Traits::BLayout>(token + kTokens * column);
    return code(lane, value, [](const auto&, const auto& tokens) { return +tokens.codes; });
  }

  // Lanes may want different registers, but a shuffle moves the same one for all.
  template <class Registers>
  TS_PORTABLE float code(int lane, int nibble, Registers registers) const {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t moved = shuffle_(lane, [&](const auto&... both) { return registers(both...)[i]; });
      if (i == nibble / 8) word = moved;
    }
    constexpr uint32_t kDoubledMagnitudes = 0xc8643210;
    const uint32_t bits = word >> nibble % 8 * 4;
    return static_cast<float>(kDoubledMagnitudes >> bits % 8 * 4 & 0xf) * ((bits & 8) != 0 ? -0.5F : 0.5F);
  }

  TS_PORTABLE float weight_scale(int row, int column) const {
    const auto [lane, value] = holder<typename Traits::SFALayout>(row + kRows * column);
    return scale(shuffle_(lane, [](const auto& weights, const auto&) { return weights.scales; }), value);
  }

  TS_PORTABLE float token_scale(int token, int column) const {
    const auto [lane, value] = holder<typename Traits::SFBLayout>(token + kTokens * column);
    return scale(shuffle_(lane, [](const auto&, const auto& tokens) { return tokens.scales; }), value);
  }

  TS_PORTABLE static float scale(uint32_t word, int value) {
    return static_cast<float>(cute::float_ue4m3_t::bitcast(word >> value / Traits::SFVecSize * 8 & 0x7f));
  }

  Shuffle shuffle_;
};

}  // namespace tilesieve::moe
