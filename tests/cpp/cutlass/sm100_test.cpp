// Holds what sm_100's kernel tells its instructions against CUTLASS's definitions of them.
#include <gtest/gtest.h>

#pragma GCC diagnostic push  // CuTe turns a warning into an error, and leaves it so
#include <cute/tensor.hpp>
#pragma GCC diagnostic pop

#include <cute/atom/copy_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm100.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>
#include <cutlass/gemm/collective/builders/sm1xx_sparse_config.inl>
#include <unordered_map>

#include "moe/sm100_operands.h"
#include "native_step.h"

namespace tilesieve::moe::fixtures {
namespace {

namespace umma = cute::UMMA;
using cute::Int;
using cute::make_coord;
using cute::Shape;

template <int kWidth>
using Traits = cute::MMA_Traits<Sm100Atom<kWidth>>;
using AnyWidth = Traits<128>;

using PositionsAtom = cutlass::Sm1xxGemmSparseConfig<AnyWidth::ValTypeA, cutlass::layout::RowMajor,
                                                     AnyWidth::ValTypeE>::TensorEAtom;
using ScalesAtom = cutlass::detail::Sm1xxBlockScaledBasicChunk<AnyWidth::SFVecSize>::SfAtom;
constexpr int kColumnsPerCodeByte = AnyWidth::ValTypeA::sparsity;
constexpr int kColumnsPerPositionByte = AnyWidth::ValTypeE::sparsity;
static_assert(AnyWidth::K == kStepColumns);

// Rows of bytes in CUTLASS's unswizzled core matrices, with so many bytes from one eight rows to the next.
template <int kRows, int kBytes, int kPitch = kCoreRows * kBytes>
auto cores() {
  constexpr auto kCore = cute::get_nonswizzle_portion(umma::Layout_K_INTER_Atom<uint8_t>{});
  const auto layout = cute::make_layout(
      cute::make_layout(cute::get<0>(kCore), cute::Layout<Int<kRows / kCoreRows>, Int<kPitch>>{}),
      cute::make_layout(cute::get<1>(kCore),
                        cute::Layout<Int<kBytes / kCoreRowBytes>, decltype(cute::cosize(kCore))>{}));
  return cute::coalesce(layout, Shape<Int<1>, Int<1>>{});
}

template <class Layout>
uint64_t cutlass_descriptor(Layout layout, uint32_t address) {
  testing::internal::CaptureStdout();  // it complains that the host has no shared addresses
  umma::SmemDescriptor descriptor = umma::make_umma_desc<umma::Major::K>(
      cute::make_tensor(cute::make_smem_ptr(static_cast<uint8_t*>(nullptr)), layout));
  testing::internal::GetCapturedStdout();
  descriptor.start_address_ = address >> 4;
  return descriptor;
}

constexpr uint32_t kStageAddress = 0x2d400;

TEST(MoeSm100, TheInstructionsDescriptorIsCutlasss) {
  EXPECT_EQ(describe_instruction(8), Traits<8>{}.idesc_.desc_);
  EXPECT_EQ(describe_instruction(40), Traits<40>{}.idesc_.desc_);
  EXPECT_EQ(describe_instruction(128), Traits<128>{}.idesc_.desc_);
}

TEST(MoeSm100, TheMatricesDescriptorsAreCutlasss) {
  using Stage = NativeStage<64>;
  constexpr int kPitch = sizeof(CodedGroup);
  const Sm100Operands<64> operands(kStageAddress, 0, 0);
  EXPECT_EQ(operands.product(1).weights,
            cutlass_descriptor(cores<128, 32>(), kStageAddress + offsetof(Stage, codes) + sizeof(Codes) / 2));
  EXPECT_EQ(operands.product(1).tokens, cutlass_descriptor(cores<64, 64, kPitch>(), kStageAddress));
  EXPECT_EQ(operands.positions().from,
            cutlass_descriptor(cores<128, 16>(), kStageAddress + offsetof(Stage, positions)));
  EXPECT_EQ(operands.weight_scales(0).from,
            cutlass_descriptor(cores<32, 16>(), kStageAddress + offsetof(Stage, scales)));
  EXPECT_EQ(operands.token_scales().from,
            cutlass_descriptor(cores<32, 16, kPitch>(), kStageAddress + offsetof(CodedGroup, scales)));
}

// The second half's positions stand where CUTLASS has those of the next 128 columns.
TEST(MoeSm100, PackedWeightsLieInCutlasssAtoms) {
  Matrix matrix = Matrix::random(1, kPanelRows, kStepColumns, /*lowest=*/1);
  matrix.repack(WeightOrder::kNativeFp4);
  for (int i = 0; i < kPanelRows * kStepColumns; ++i) {
    const int column = i % kStepColumns;
    const int side = i / kStepColumns % 2;
    const int twin = i / kStepColumns / 2 % kStripTwins;
    const int strip = i / kStepColumns / kStripRows;
    const auto [half, row] = native_row(strip, twin, side);
    const int octet = static_cast<int>(half * kStepColumns + PositionsAtom{}(row, column)) / kOctetColumns;
    const int positions =
        matrix.packed_positions.values[octet * kOctetColumns / kColumnsPerPositionByte] >> octet % 2 * 4;
    const Byte* pairs =
        &matrix.packed_codes
             .values[half * sizeof(Codes) / 2 + cores<128, 32>()(row, column / kOctetColumns * 2)];
    const Byte scale =
        matrix.packed_scales.values[half * cute::cosize(ScalesAtom{}) + ScalesAtom{}(row, column)];
    double weight = 0;
    for (int survivor = 0; survivor < 2; ++survivor) {
      if ((positions >> 2 * survivor & 3) == column / 2 % 4)
        weight = code_value(pairs[survivor] >> column % 2 * 4 & 0xf);
    }
    ASSERT_EQ(weight * scale_value(scale), matrix.weight(0, row_in_panel(strip, twin, side), column)) << i;
  }
}

// Carries out the kernel's instructions. It finds every byte through a descriptor or one of CUTLASS's
// layouts, and throws if a byte of tensor memory was never written.
template <int kWidth>
class TensorCores {
 public:
  using Operands = Sm100Operands<kWidth>;

  explicit TensorCores(const NativeStage<kWidth>& stage) : stage_(reinterpret_cast<const Byte*>(&stage)) {}

  template <class Atom>
  void copy(typename Operands::Copy copy) {
    constexpr typename cute::Copy_Traits<Atom>::ValID kPlaces;  // of (row, bit, and perhaps which copy)
    for (int i = 0; i < cute::size(kPlaces); ++i) {
      const auto coordinate = cute::idx2crd(i, cute::shape(kPlaces));
      const int bit = cute::get<1>(coordinate);
      if (bit % 8 == 0)
        bytes_[4 * copy.to + kPlaces(i) / 8] = shared(copy.from, cute::get<0>(coordinate), bit / 8);
    }
  }

  void multiply(const typename Operands::Product& product, uint32_t instruction) {
    const umma::InstrDescriptorBlockScaled fields = {instruction};
    const auto places = fragment<typename Traits<kWidth>::FrgTypeC, Int<kWidth>>();
    for (int row = 0; row < fields.m_dim_ << 4; ++row) {
      for (int token = 0; token < fields.n_dim_ << 3; ++token)
        sums_[product.sums + places(make_coord(row, token), 0, 0)] = sum(product, row, token);
    }
  }

  // One of the registers that a load fills.
  float load(uint32_t address, int lane, int index) const {
    using Load = cute::Copy_Traits<SumsLoad>;
    return sums_.at(address + Load::ValID{}(Load::DstLayout{}(lane, 32 * index)) / 32);
  }

  // The columns of tensor memory that hold operands, and those that hold sums, must not meet.
  bool keeps_apart() const {
    return std::ranges::none_of(bytes_, [&](const auto& byte) {
      return sums_.contains(byte.first / 4) || byte.first / 4 % (1 << 16) >= kTensorColumns;
    });
  }

 private:
  using ScaleColumns = Shape<Int<kBlockColumns>, Int<kStepBlocks>>;

  template <class Fragment, class Columns>
  static auto fragment() {
    return Fragment::make(Shape<Shape<Int<kHalfRows>, Columns>, Int<1>, Int<1>>{}).layout();
  }

  Byte shared(uint64_t bits, int row, int byte) const {
    const umma::SmemDescriptor descriptor = {bits};
    const int unit = descriptor.start_address_ + row / 8 * descriptor.stride_byte_offset_ + row % 8 +
                     byte / 16 * descriptor.leading_byte_offset_;
    return stage_[16 * unit + byte % 16 - kStageAddress];
  }

  // A quarter of the rows reads the copy of the scales that lies in its own quarter.
  template <class Fragment>
  double scale(uint32_t address, int index, int row, int column) const {
    const auto places = fragment<Fragment, ScaleColumns>();
    return scale_value(
        bytes_.at(4 * address + places(make_coord(make_coord(index, row / 32), column), 0, 0)));
  }

  float sum(const typename Operands::Product& product, int row, int token) const {
    const auto places = fragment<AnyWidth::FrgTypeE, Int<kStepColumns>>();
    double total = 0;
    for (int octet = 0; octet < kStepColumns; octet += kOctetColumns) {
      const int place = places(make_coord(row, octet), 0, 0);
      const int positions =
          bytes_.at(4 * product.positions + place / kColumnsPerPositionByte) >> place / kOctetColumns % 2 * 4;
      double unscaled = 0;
      for (int survivor = 0; survivor < 2; ++survivor) {
        const Byte weights = shared(product.weights, row, octet / kColumnsPerCodeByte + survivor);
        const Byte values = shared(product.tokens, token, octet / 2 + (positions >> 2 * survivor & 3));
        unscaled += code_value(weights & 0xf) * code_value(values & 0xf) +
                    code_value(weights >> 4) * code_value(values >> 4);
      }
      total += unscaled * scale<AnyWidth::FrgTypeSFA>(product.weight_scales, row, row, octet) *
               scale<AnyWidth::FrgTypeSFB>(product.token_scales, token, row, octet);
    }
    return static_cast<float>(total);
  }

  const Byte* stage_;
  std::unordered_map<uint32_t, Byte> bytes_;  // by four times the address of their word
  std::unordered_map<uint32_t, float> sums_;
};

template <int kWidth>
void expect_right_sums(int panel, int number, int tokens) {
  using Operands = Sm100Operands<kWidth>;
  const NativeStep<kWidth> step(panel, number);
  const Operands operands(kStageAddress, 0, Operands::kMostStages - 1);
  TensorCores<kWidth> cores(*step.stage);
  cores.template copy<PositionsCopy>(operands.positions());
  cores.template copy<ScalesCopy>(operands.token_scales());
  for (const int half : {0, 1}) cores.template copy<ScalesCopy>(operands.weight_scales(half));
  for (const int half : {0, 1}) cores.multiply(operands.product(half), describe_instruction(tokens));
  EXPECT_TRUE(cores.keeps_apart());

  for (int i = 0; i < kPanelStrips * tokens / kGroupRows * 32 * 4; ++i) {
    const int index = i % 4;
    const int lane = i / 4 % 32;
    const int strip = i / 128 % kPanelStrips;
    const int group = i / 128 / kPanelStrips;
    const uint32_t address = Operands::sums(0, strip, group / 2 * 2 * kGroupRows);
    ASSERT_EQ((address >> 16) / 32, strip % kBandStrips) << "a warp can reach only its own quarter";
    ASSERT_EQ(cores.load(address, lane, group % 2 * 4 + index), step.lane_sum(strip, group, lane, index))
        << i;
  }
}

TEST(MoeSm100, EveryLaneGetsTheSumsThatTheEpilogueExpects) { expect_right_sums<128>(0, 0, 128); }

TEST(MoeSm100, ANarrowInstructionOverPaddingIsRightToo) { expect_right_sums<32>(1, 1, 24); }

}  // namespace
}  // namespace tilesieve::moe::fixtures
