// How tcgen05's instructions are told where a step lies: descriptors for shared memory, and addresses in
// tensor memory, which has 128 rows of 512 words.
#pragma once

#include <cute/arch/copy_sm100.hpp>
#include <cute/arch/mma_sm100_umma.hpp>

#include "moe/tile_shape.h"

namespace tilesieve::moe {

// Its width is only checked: the instruction's descriptor has the one that counts.
template <int kWidth>
using Sm100Atom = cute::SM100_MMA_MXF4NVF4_SS_SPARSE<cute::float_e2m1_t, cute::float_e2m1_t, float,
                                                     cute::float_ue4m3_t, kHalfRows, kWidth, kBlockColumns,
                                                     cute::UMMA::Major::K, cute::UMMA::Major::K>;

using PositionsCopy = cute::SM100::TMEM::UTCCP::SM100_UTCCP_128dp128bit_1cta;
using ScalesCopy =
    cute::SM100::TMEM::UTCCP::SM100_UTCCP_4x32dp128bit_1cta;  // the same 32 rows to each quarter
using SumsLoad = cute::SM100::TMEM::LOAD::SM100_TMEM_LOAD_16dp256b2x;

inline constexpr int kTensorColumns = 512;

TS_PORTABLE constexpr uint32_t tensor_address(uint32_t row, uint32_t column) { return row << 16 | column; }

// Core matrices with no swizzle. The two distances are to the next along a row, and to the next eight rows.
TS_PORTABLE constexpr uint64_t describe_cores(uint32_t address, uint32_t along, uint32_t down) {
  constexpr uint64_t kVersion = uint64_t{1} << 46;
  return kVersion | uint64_t{down / 16} << 32 | along / 16 << 16 | address / 16 % (1 << 14);
}

// Sparse e2m1 times e2m1 under ue4m3 scales, for half a panel and a multiple of 8 tokens.
TS_PORTABLE constexpr uint32_t describe_instruction(uint32_t tokens) {
  constexpr uint32_t kSparse = 1 << 2;
  constexpr uint32_t kBothE2m1 = 1 << 7 | 1 << 10;
  return kHalfRows / 16 << 24 | tokens / 8 << 17 | kBothE2m1 | kSparse;
}

// Codes are read from shared memory. Positions and scales must first be copied to tensor memory, 16 bytes to
// a row. There they follow the sums, and each stage has columns of its own.
template <int kWidth>
class Sm100Operands {
 public:
  static constexpr int kCopyColumns = kCoreRowBytes / 4;
  static constexpr int kStageColumns = (kPanelHalves + 2) * kCopyColumns;
  static constexpr int kMostStages = (kTensorColumns - kPanelHalves * kWidth) / kStageColumns;
  static_assert(kWidth >= kQuarterRows && kWidth <= CodedGroup::kSlots * kQuarterRows,
                "the tokens' scales are one copy of 32 rows");

  struct Copy {
    uint64_t from;
    uint32_t to;
  };

  struct Product {
    uint64_t weights;
    uint64_t tokens;
    uint32_t sums;
    uint32_t positions;
    uint32_t weight_scales;
    uint32_t token_scales;
  };

  TS_PORTABLE constexpr Sm100Operands(uint32_t stage_address, uint32_t tensor_base, uint32_t stage)
      : shared_(stage_address),
        base_(tensor_base),
        own_(base_ + kPanelHalves * kWidth + stage * kStageColumns) {}

  TS_PORTABLE constexpr Copy positions() const {
    return {describe_cores(shared_ + kPositionsAt, kOneCoreWide, kCoreBytes), own_};
  }

  TS_PORTABLE constexpr Copy token_scales() const {
    return {describe_cores(shared_ + sizeof(CodedGroup::codes), kOneCoreWide, sizeof(CodedGroup)),
            own_ + kCopyColumns};
  }

  TS_PORTABLE constexpr Copy weight_scales(uint32_t half) const {
    const uint32_t first = kScalesAt + half * (sizeof(NativeScales) / kPanelHalves);
    return {describe_cores(shared_ + first, kOneCoreWide, kCoreBytes), own_ + (2 + half) * kCopyColumns};
  }

  TS_PORTABLE constexpr Product product(uint32_t half) const {
    const uint32_t codes = kCodesAt + half * (sizeof(NativeCodes) / kPanelHalves);
    return {.weights = describe_cores(shared_ + codes, kCoreBytes, 2 * kCoreBytes),
            .tokens = describe_cores(shared_, kCoreBytes, sizeof(CodedGroup)),
            .sums = base_ + half * kWidth,
            .positions = positions().to + half * (kCopyColumns / kPanelHalves),
            .weight_scales = weight_scales(half).to,
            .token_scales = token_scales().to};
  }

  // Where a strip's sums start, from the first token given.
  TS_PORTABLE static constexpr uint32_t sums(uint32_t tensor_base, int strip, int token) {
    const auto [half, row] = native_row(strip, 0, 0);
    return tensor_base + tensor_address(row, half * kWidth + token);
  }

 private:
  // Within a NativeStage. NVRTC's offsetof is no constant.
  static constexpr uint32_t kCodesAt = sizeof(NativeStage<kWidth>::tokens);
  static constexpr uint32_t kPositionsAt = kCodesAt + sizeof(NativeCodes);
  static constexpr uint32_t kScalesAt = kPositionsAt + sizeof(NativePositions);
  static constexpr uint32_t kCoreBytes = kCoreRows * kCoreRowBytes;
  static constexpr uint32_t kOneCoreWide = kCoreRowBytes;  // a distance that is never used

  uint32_t shared_;
  uint32_t base_;
  uint32_t own_;
};

}  // namespace tilesieve::moe
