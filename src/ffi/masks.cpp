// Exports for building masks.
#include <tvm/ffi/container/shape.h>

#include "ffi/common.h"
#include "tilesieve/mask.h"

namespace tilesieve::ffi {
namespace {

using std::int64_t;
using MaybeTensor = const Optional<TensorView>&;
using MaybeCount = const Optional<int64_t>&;

std::optional<int64_t> count(MaybeCount value) {
  return value.has_value() ? std::optional(value.value()) : std::nullopt;
}

masks::Description intervals(const TensorView& bounds, bool causal, MaybeCount query_length) {
  return masks::Intervals{view(bounds), causal, count(query_length)};
}

masks::Description documents(MaybeTensor lengths, MaybeTensor offsets, MaybeTensor position_ids,
                             MaybeTensor keep, int64_t tokens, bool causal, MaybeCount left,
                             MaybeCount right) {
  return masks::Documents{view(lengths), view(offsets), view(position_ids),
                          tokens,        causal,        {count(left), count(right)},
                          view(keep)};
}

masks::Description sliding_window(int64_t tokens, int64_t query_length, MaybeCount left, MaybeCount right,
                                  bool causal, int64_t global_tokens) {
  return masks::SlidingWindow{tokens, {count(left), count(right)}, causal, global_tokens, query_length};
}

masks::Description prefix_lm(const TensorView& prefix_lengths, const TensorView& lengths, int64_t tokens) {
  return masks::PrefixLm{view(prefix_lengths), view(lengths), tokens};
}

masks::Description shared_prompt(const TensorView& groups, int64_t tokens) {
  return masks::SharedPrompt{view(groups), tokens};
}

masks::Description key_padding(MaybeTensor keep, MaybeTensor lengths, int64_t tokens, int64_t query_length,
                               bool causal, MaybeCount left, MaybeCount right) {
  return masks::KeyPadding{view(keep),  view(lengths), tokens, causal, {count(left), count(right)},
                           query_length};
}

masks::Description selection(const TensorView& source, int64_t source_queries, int64_t source_keys,
                             const TensorView& queries, const TensorView& keys, int64_t query_length,
                             int64_t key_length) {
  return masks::Selection{
      {view(source), source_queries, source_keys}, view(queries), view(keys), query_length, key_length};
}

// The two exports of a builder, which both take the arguments of its description.
template <auto Describe>
struct Builder;

template <class... Arguments, masks::Description (*Describe)(Arguments...)>
struct Builder<Describe> {
  // The three sizes of the storage, then the bytes of workspace.
  static tvm::ffi::Shape check(Arguments... arguments) {
    const masks::Requirements needs = masks::check(Describe(arguments...));
    return {needs.batch, needs.heads, mask_words(needs.query_length, needs.key_length),
            static_cast<int64_t>(needs.workspace_bytes)};
  }

  static void prepare(const TensorView& storage, MaybeTensor workspace, Arguments... arguments) {
    masks::prepare(Describe(arguments...), view(storage),
                   workspace.has_value() ? workspace_of(workspace.value()) : Workspace{},
                   current_stream(storage.device()));
  }
};

void expand(const TensorView& storage, MaybeTensor blocks, int64_t query_length, int64_t key_length,
            const TensorView& visible) {
  masks::expand({view(storage), query_length, key_length, view(blocks)}, view(visible),
                current_stream(storage.device()));
}

void count_tiles(const TensorView& storage, MaybeTensor blocks, int64_t query_length, int64_t key_length,
                 const TensorView& counts, MaybeTensor reach) {
  masks::count_tiles({view(storage), query_length, key_length, view(blocks)}, view(counts), view(reach),
                     current_stream(storage.device()));
}

}  // namespace

#define TILESIEVE_EXPORT_BUILDER(name)                  \
  TILESIEVE_EXPORT(mask_##name, Builder<name>::prepare) \
  TILESIEVE_EXPORT(mask_##name##_check, Builder<name>::check)

TILESIEVE_EXPORT_BUILDER(documents)
TILESIEVE_EXPORT_BUILDER(intervals)
TILESIEVE_EXPORT_BUILDER(key_padding)
TILESIEVE_EXPORT_BUILDER(prefix_lm)
TILESIEVE_EXPORT_BUILDER(selection)
TILESIEVE_EXPORT_BUILDER(shared_prompt)
TILESIEVE_EXPORT_BUILDER(sliding_window)
TILESIEVE_EXPORT(mask_count_tiles, count_tiles)
TILESIEVE_EXPORT(mask_expand, expand)
TILESIEVE_EXPORT(mask_words, mask_words)

}  // namespace tilesieve::ffi
