#include "attention/decode/call.h"

#include <algorithm>
#include <numeric>

namespace tilesieve::attention::decode {

Call Call::of(const Problem& problem) {
  const int page_size = std::max(problem.key_length, 1);
  return {problem,
          {.capacity = problem.key_length, .pages = problem.batch, .page_size = page_size},
          {page_size, problem.mask_kind == MaskKind::kCausal ? 1 : std::max(problem.query_length, 1)}};
}

bool Call::shares_kv() const {
  const Operand& k = problem.k;
  const Operand& v = problem.v;
  return problem.value_size <= problem.head_size && k.data == v.data &&
         k.channel_stride == v.channel_stride && k.token_stride == v.token_stride &&
         (k.batch_stride == v.batch_stride || cache.pages == 1) &&
         (k.head_stride == v.head_stride || problem.kv_heads == 1);
}

int Call::pack_heads() const {
  const MaskParams& mask = problem.mask;
  const int heads = std::gcd<int, int>(problem.heads / problem.kv_heads, mask.heads_per_plane);
  return mask.blocks.data == nullptr ? heads : std::gcd<int, int>(heads, mask.blocks.heads_per_plane);
}

Work Call::work(int strand_rows) const {
  const int heads = pack_heads();
  const int pack_rows = heads * problem.query_length;
  return {cache,
          reach,
          {heads, pack_rows, problem.heads / heads, strand_rows, ceil_div(pack_rows, strand_rows)},
          problem.mask};
}

}  // namespace tilesieve::attention::decode
