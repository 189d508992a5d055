// What the host passes to the kernel that turns e4m3 operands into bfloat16.
#pragma once

#include "attention/pass_params.h"
#include "common/rows.h"

namespace tilesieve {

// One operand. Its copy is [batch, tokens, heads, size], with each row padded to whole chunks.
struct WidenedOperand {
  static constexpr int kChunk = 8;

  StridedRows source;
  Descale descale;
  uint16_t* copy;
  int64_t rows;
  int tokens;
  int heads;

  struct Row {
    const char* source;
    float factor;
  };

  TS_PORTABLE int row_chunks() const { return ceil_div(source.first.size, kChunk); }
  TS_PORTABLE int64_t chunks() const { return rows * row_chunks(); }

  TS_PORTABLE Row row(int64_t index) const {
    const auto head = static_cast<int>(index % heads);
    const auto batch = static_cast<int>(index / heads / tokens);
    return {source.head(batch, head).data + index / heads % tokens * source.first.token_stride,
            descale.at(batch, head)};
  }
};

struct WidenParams {
  static constexpr int kOperands = 5;

  WidenedOperand operands[kOperands];
};

}  // namespace tilesieve
