// Column-interval masks: each key hides itself from at most two intervals of query rows.
#pragma once

#include <concepts>
#include <optional>
#include <variant>

#include "tilesieve/core.h"

namespace [[gnu::visibility("default")]] tilesieve {

// A mask in the form that the kernels read. The layout of `storage` is private to one build of the library.
struct Mask {
  // int32 [batch or 1, mask heads, mask_words(query_length, key_length)], contiguous.
  // Query head h of H reads mask head h / (H / mask heads).
  Tensor storage;
  std::int64_t query_length;
  std::int64_t key_length;
  // Bool [batch or 1, block heads, ceil(query_length / 128), ceil(key_length / 128)] with any strides, which
  // the caller may set. False also hides that square of 128 queries by 128 keys. Its heads are shared as
  // above.
  std::optional<Tensor> blocks;
};

// Linear in ceil(query_length / 128) and ceil(key_length / 128), with no constant term.
std::int64_t mask_words(std::int64_t query_length, std::int64_t key_length);

namespace masks {

// The descriptions below are those of docs/masks.md. Their tensors are int32 or int64 with any strides;
// `keep` may also be bool or a narrower integer. A batch axis in brackets may be left out, and one of size 1
// broadcasts. Where queries and keys differ in number, their positions are counted from the end. Tokens that
// lie in no document see nothing, and nothing sees them.

// A query sees the keys less than `left` positions behind it and less than `right` ahead. An absent side has
// no limit, and one number stands for both.
struct Window {
  using Side = std::optional<std::int64_t>;

  Window() = default;
  Window(Side left, Side right) : left(left), right(right) {}
  template <std::convertible_to<Side> Both>
  Window(Both both) : Window(both, both) {}  // NOLINT(misc-explicit-constructor)

  Side left;
  Side right;
};

// For each key, the query rows that cannot see it.
struct Intervals {
  Tensor bounds;  // [batch, heads, keys, 1 or 2] if causal, else [batch, heads, keys, 2 or 4]
  bool causal = false;
  std::optional<std::int64_t> query_length;
};

// Packed documents, given in exactly one of three ways.
struct Documents {
  std::optional<Tensor> lengths;       // [(batch), documents]
  std::optional<Tensor> offsets;       // [(batch), documents + 1], from 0
  std::optional<Tensor> position_ids;  // [(batch), tokens]: a document goes on while they rise by one
  std::int64_t tokens;
  bool causal = true;
  Window window;
  std::optional<Tensor> keep;  // [(batch), tokens]: 0 for a key that no query sees
};

struct SlidingWindow {
  std::int64_t tokens;
  Window window;
  bool causal = true;
  std::int64_t global_tokens = 0;  // the first tokens, to which the window does not apply
  std::optional<std::int64_t> query_length;
};

// Causal documents, each with a prefix that all of it sees.
struct PrefixLm {
  Tensor prefix_lengths;  // [(batch), documents]
  Tensor lengths;         // [(batch), documents]
  std::int64_t tokens;
};

// Causal groups of a prompt and its answers. An answer sees the prompt and itself.
struct SharedPrompt {
  Tensor groups;  // [(batch), groups, 1 + answers]: the prompt's length, then the answers'
  std::int64_t tokens;
};

// Padded keys, given in exactly one of two ways.
struct KeyPadding {
  std::optional<Tensor> keep;     // [(batch), tokens]
  std::optional<Tensor> lengths;  // [batch]: the keys before the padding
  std::int64_t tokens;
  bool causal = false;
  Window window;
  std::optional<std::int64_t> query_length;
};

// The part of another mask that some of its queries have with some of its keys, both chosen in blocks of 128.
// The source's `blocks` are left for the caller to select.
struct Selection {
  Mask source;
  Tensor queries;  // [ceil(query_length / 128)]: the first of each block, in rising order
  Tensor keys;     // [ceil(key_length / 128), 2]: where each block begins and ends; a short one is padded
  std::int64_t query_length;
  std::int64_t key_length;
};

using Description =
    std::variant<Intervals, Documents, SlidingWindow, PrefixLm, SharedPrompt, KeyPadding, Selection>;

// What a description needs in order to be prepared.
struct Requirements {
  std::int64_t batch;
  std::int64_t heads;
  std::int64_t query_length;
  std::int64_t key_length;
  std::size_t workspace_bytes;
};

// Checks the shapes, and the values of those tensors that are on the host. Touches no device.
Requirements check(const Description& description);

// Checks the description and fills `storage`, on whose device all its tensors must be. Values on a GPU are
// read by the host only under TILESIEVE_DEBUG; wrong ones give a valid mask, and no access out of bounds.
Mask prepare(const Description& description, const Tensor& storage, Workspace workspace, Stream stream);

// Writes whether each pair is visible into a contiguous bool [batch, mask heads, queries, keys]. Beside
// blocks, its heads are the least common multiple of the two counts.
void expand(const Mask& mask, const Tensor& visible, Stream stream);

// The work of a mask in tiles of 128 by 128. For each tile of queries and then each tile of keys, writes how
// many tiles it meets that are not skipped, summed over the batch entries and heads that `expand` writes.
// `counts` is contiguous int64, and so is `reach` [query tiles, 4]. That gets two runs of key tiles, each as
// its begin and end, which hold all that a tile of queries meets.
void count_tiles(const Mask& mask, const Tensor& counts, const std::optional<Tensor>& reach, Stream stream);

}  // namespace masks
}  // namespace tilesieve
