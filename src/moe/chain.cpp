#include "moe/chain.h"

#include "runtime/driver.h"
#include "runtime/tensor_map.h"

namespace tilesieve::moe::gpu {

int span_for(int tokens, int columns) {
  constexpr int kLeastSpan = 32 * kOctetColumns;  // one warp's
  constexpr int kEnoughBlocks = 32;
  int span = kPassColumns;
  while (span > kLeastSpan && int64_t{tokens} * ceil_div(columns, span) <= kEnoughBlocks) span /= 2;
  return span;
}

void Chain::product(const Tiling& tiling, const ProductParams& params) const {
  const TileShape& shape = tiling.shape();
  launch(ProductVariant{shape}, params.product.blocks, 1, shape.threads(), shape.shared_bytes(), params);
}

void Chain::combine(const Combination& combination, bool plan_is_ready) const {
  const bool few = combination.top_k <= 2;
  const int span = span_for(combination.tokens, combination.columns);
  const int parts = ceil_div(combination.columns, (few ? 2 : 1) * span);
  pass(few ? kCombineFew : kCombineMany, int64_t{combination.tokens} * parts,
       CombineParams{combination, parts, plan_is_ready}, 0, span / kOctetColumns);
}

TensorMap Chain::map_rows(const Tiling& tiling, BFloat16Bits* first, int64_t rows, int64_t columns) const {
  if (!tiling.shape().sends_rows()) return {};
  constexpr int64_t kBytes = sizeof(BFloat16Bits);
  const runtime::ContextGuard context(device_);
  return runtime::make_tensor_map(ElementType::kBFloat16, first,
                                  {{columns, kBytes, kBandRows}, {rows, kBytes * columns, kGroupRows}});
}

}  // namespace tilesieve::moe::gpu
