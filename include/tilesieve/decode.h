// Decoding: attention of a few queries over a long cache, which may be paged and only partly used.
#pragma once

#include <optional>

#include "tilesieve/attention.h"

namespace [[gnu::visibility("default")]] tilesieve {

// Fields with no comment are as in AttentionInputs. A sequence's last query is level with its last used key.
// Values on a GPU are read by the host only under TILESIEVE_DEBUG; wrong ones cause no access out of bounds.
struct DecodeInputs {
  Tensor q;
  Tensor k;  // [batch, capacity, kv heads, size], or with a page table [pages, page size, kv heads, size]
  Tensor v;  // the same, with the value size; read only once if it is a view of k's first channels
  std::optional<Tensor> lengths;     // int32 [batch]: the keys in use; all of the capacity if absent
  std::optional<Tensor> page_table;  // int32 [batch, max pages]; the capacity is max pages x page size
  std::optional<Mask> mask;          // built for the capacity; lengths, `causal` and `window` narrow it
  bool causal = false;
  masks::Window window;
  std::optional<double> scale;
  std::optional<double> softcap;
  std::optional<Tensor> sink;
};

// Depends on no tensor's values.
std::size_t decode_attention_workspace(const DecodeInputs& inputs);
void decode_attention(const DecodeInputs& inputs, const AttentionOutputs& outputs, Workspace workspace,
                      Stream stream);

}  // namespace tilesieve
