// One step of a native product: its operands as the kernels' stage holds them, and the sums that they must
// give.
#pragma once

#include <cstring>
#include <memory>

#include "moe/tile_shape.h"
#include "moe_fixtures.h"

namespace tilesieve::moe::fixtures {

// The second panel and the second step are partly padding. The tile starts at an odd group.
template <int kWidth>
class NativeStep {
 public:
  static constexpr int kExpert = 1;
  static constexpr int kFirstToken = 5 * kGroupRows;

  NativeStep(int panel, int step) : panel_(panel), step_(step) {
    matrix_.repack(WeightOrder::kNativeFp4);
    const PackedMatrix planes = matrix_.planes();
    const int64_t at = planes.index(kExpert, panel, step);
    std::memcpy(&stage->codes, planes.codes + at, sizeof(Codes));
    std::memcpy(&stage->positions, planes.positions + at, sizeof(Positions));
    std::memcpy(&stage->scales, planes.scales + at, sizeof(Scales));

    std::vector<CodedGroup> groups(std::size_t{kSteps} * kGroups);
    const TokenOperand operand = {groups.data(), kGroups};
    std::mt19937 engine(kWidth);  // NOLINT(bugprone-random-generator-seed): failures must repeat
    for (int i = 0; i < std::ssize(octets_); ++i) {
      const Byte scale = kHalfScale + engine() % (kNearlyTwoScale - kHalfScale + 1);
      octets_[i] = {static_cast<uint32_t>(engine()), i % kBlockOctets == 0 ? scale : octets_[i - 1].scale};
      store_coded(operand, i / kRowOctets, i % kRowOctets * kOctetColumns, octets_[i]);
    }
    std::memcpy(stage->tokens, operand.group<CodedGroup>(step, kFirstToken), sizeof(stage->tokens));
  }

  // From the checkpoint's bytes. A float holds it exactly.
  float sum(int row, int token) const {
    double total = 0;
    for (int column = step_ * kStepColumns; column < (step_ + 1) * kStepColumns; ++column) {
      const auto [codes, scale] = octets_[(kFirstToken + token) * kRowOctets + column / kOctetColumns];
      total += matrix_.weight(kExpert, panel_ * kPanelRows + row, column) *
               code_value(codes >> column % kOctetColumns * 4 & 0xf) * scale_value(scale);
    }
    return static_cast<float>(total);
  }

  // What the epilogue takes one of a lane's four sums of a group to be.
  float lane_sum(int strip, int group, int lane, int index) const {
    return sum(row_in_panel(strip, lane / 4, index / 2), group * kGroupRows + lane % 4 * 2 + index % 2);
  }

  std::unique_ptr<NativeStage<kWidth>> stage = std::make_unique<NativeStage<kWidth>>();

 private:
  static constexpr int kSteps = 2;
  static constexpr int kGroups = (kFirstToken + kWidth) / kGroupRows;
  static constexpr int kRowOctets = kSteps * kStepColumns / kOctetColumns;

  int panel_;
  int step_;
  Matrix matrix_ = Matrix::random(2, kPanelRows + 100, kStepColumns + 96, kHalfScale, kNearlyTwoScale);
  std::vector<CodedOctet> octets_ = std::vector<CodedOctet>(std::size_t{kGroups} * kGroupRows * kRowOctets);
};

}  // namespace tilesieve::moe::fixtures
