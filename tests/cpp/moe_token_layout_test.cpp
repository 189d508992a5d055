// That tokens are stored where the tensor cores read them.
#include <gtest/gtest.h>

#include <cstring>
#include <vector>

#include "moe/token_layout.h"

namespace tilesieve::moe {
namespace {

// Every value is its own row and column.
class MoeTokenLayout : public testing::Test {
 protected:
  static constexpr int kSteps = 2;
  static constexpr int kGroups = 3;
  static constexpr int kRows = kGroups * kGroupRows;
  static constexpr int kColumns = kSteps * kStepColumns;

  static uint16_t label(int row, int column) { return 1 + row * kColumns + column; }

  MoeTokenLayout() {
    for (int row = 0; row < kRows; ++row) {
      for (int column = 0; column < kColumns; ++column) {
        operand.chunk(row, column, column % 2)->values[column % kChunkSpan / 2] = label(row, column);
      }
    }
  }

  std::vector<TokenGroup> groups = std::vector<TokenGroup>(std::size_t{kSteps} * kGroups);
  TokenOperand operand = {groups.data(), kGroups};
};

// An instruction takes a block's even columns, and then its odd ones.
int column_of(int block, int k) { return block * kBlockColumns + k % 16 * 2 + k / 16; }

uint16_t value_at(const void* base, int byte) {
  uint16_t value = 0;
  std::memcpy(&value, static_cast<const char*>(base) + byte, sizeof(value));
  return value;
}

// Rows of a slab are 128 bytes apart, and the swizzle XORs bits 7 to 9 of an address into bits 4 to 6.
TEST_F(MoeTokenLayout, ADescriptorWithThe128ByteSwizzleReadsEachBlock) {
  static_assert(sizeof(TokenGroup) == 2048);
  for (int block = 0; block < kSteps * kStepBlocks; ++block) {
    const TokenGroup* tile = operand.group(block / kStepBlocks, 0);
    const int start = block % kStepBlocks / 2 * 1024 + block % 2 * 64;
    for (int row = 0; row < kRows; ++row) {
      for (int k = 0; k < kBlockColumns; ++k) {
        const int plain = start + row / 8 * 2048 + row % 8 * 128 + 2 * k;
        ASSERT_EQ(value_at(tile, plain ^ (plain >> 3 & 0x70)), label(row, column_of(block, k)));
      }
    }
  }
}

TEST_F(MoeTokenLayout, FourChunksAreABlockInTheInstructionsOrder) {
  for (int block = 0; block < kSteps * kStepBlocks; ++block) {
    for (int row = 0; row < kRows; ++row) {
      TokenGroup* group = operand.group(block / kStepBlocks, row);
      for (int k = 0; k < kBlockColumns; ++k) {
        const TokenChunk* chunk = group->chunk(row % kGroupRows, block % kStepBlocks * 4 + k / 8);
        ASSERT_EQ(value_at(chunk, k % 8 * 2), label(row, column_of(block, k)));
      }
    }
  }
}

TEST_F(MoeTokenLayout, TheRowsOfAChunkLieInDifferentBanks) {
  TokenGroup& group = groups[0];
  for (int index = 0; index < 2 * TokenGroup::kSlabChunks; ++index) {
    unsigned banks = 0;
    for (int row = 0; row < kGroupRows; ++row) {
      const auto byte = reinterpret_cast<char*>(group.chunk(row, index)) - reinterpret_cast<char*>(&group);
      banks |= 1U << byte % 128 / 16;
    }
    EXPECT_EQ(banks, 0xff) << index;
  }
}

}  // namespace
}  // namespace tilesieve::moe
