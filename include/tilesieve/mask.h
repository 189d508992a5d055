// Column-interval masks: each key hides itself from at most two intervals of query rows.
#pragma once

#include "tilesieve/core.h"

namespace tilesieve {

// A mask in the form that the kernels read. The layout of `storage` is private to one build of the library.
struct Mask {
  // int32 [batch or 1, mask heads, mask_words(query_length, key_length)], contiguous.
  // Query head h of H reads mask head h / (H / mask heads).
  Tensor storage;
  std::int64_t query_length;
  std::int64_t key_length;
};

// Linear in ceil(query_length / 128) and ceil(key_length / 128), with no constant term.
std::int64_t mask_words(std::int64_t query_length, std::int64_t key_length);

}  // namespace tilesieve
