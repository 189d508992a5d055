// Joins a part's tokens to a total's, on either device.
#pragma once

#include <cuda/std/cmath>
#include <cuda/std/limits>

#include "masks/mask.h"

namespace tilesieve::parallel {

inline constexpr int kJoinThreads = 256;
inline constexpr int kTokensPerSlice = 4;

struct JoinParams {
  void* total;
  const void* part;
  void* lse;  // both null for a plain sum
  const void* part_lse;
  const int* blocks;  // null if each block is its own
  int blocks_per_block;
  int64_t part_batch_stride;  // in elements
  int64_t part_token_stride;
  int batch;
  int tokens;
  int part_tokens;
  int heads;
  int size;

  TS_PORTABLE int slices_per_entry() const { return ceil_div(tokens, kTokensPerSlice); }
};

// A few tokens of one batch entry. Elements move kWidth at a time, which divides the size.
template <class Total, class Part, class Wide, int kWidth>
class Slice {
 public:
  TS_PORTABLE Slice(const JoinParams& params, uint32_t index)
      : params_(params),
        entry_(static_cast<int>(index / params.slices_per_entry())),
        first_(static_cast<int>(index % params.slices_per_entry()) * kTokensPerSlice),
        count_(lesser(kTokensPerSlice, params.tokens - first_)) {}

  // These two share out among `workers`. All must finish the values before any starts on the lses.
  TS_PORTABLE void join_values(int worker, int workers) const {
    const int pieces = params_.heads * params_.size / kWidth;
    for (int index = worker; index < count_ * pieces; index += workers)
      join_piece(first_ + index / pieces, index % pieces * kWidth);
  }

  TS_PORTABLE void join_lses(int worker, int workers) const {
    for (int index = worker; index < count_ * params_.heads; index += workers) {
      const int token = first_ + index % count_;
      const int head = index / count_;
      Wide& joined = lse(head, token);
      for_each_source(token, [&](int source) { joined = shares(joined, part_lse(head, source)).lse; });
    }
  }

 private:
  template <class T>
  struct alignas(lesser<int>(sizeof(T) * kWidth, 16)) Piece {
    T values[kWidth];
  };

  struct Shares {
    Wide total;
    Wide part;
    Wide lse;
  };

  TS_PORTABLE static Shares shares(Wide total_lse, Wide part_lse) {
    if (part_lse == -cuda::std::numeric_limits<Wide>::infinity()) return {1, 0, total_lse};
    const Wide top = greater(total_lse, part_lse);
    const Wide total = cuda::std::exp(total_lse - top);
    const Wide part = cuda::std::exp(part_lse - top);
    return {total / (total + part), part / (total + part), top + cuda::std::log(total + part)};
  }

  TS_PORTABLE Wide& lse(int head, int token) const {
    return static_cast<Wide*>(params_.lse)[(int64_t{entry_} * params_.heads + head) * params_.tokens + token];
  }
  TS_PORTABLE Wide part_lse(int head, int token) const {
    return static_cast<const Wide*>(
        params_.part_lse)[(int64_t{entry_} * params_.heads + head) * params_.part_tokens + token];
  }

  template <class Use>
  TS_PORTABLE void for_each_source(int token, Use use) const {
    if (params_.blocks == nullptr) return use(token);
    const int* blocks = params_.blocks + int64_t{token / kMaskBlock} * params_.blocks_per_block;
    for (int i = 0; i < params_.blocks_per_block; ++i) {
      const int64_t source = int64_t{blocks[i]} * kMaskBlock + token % kMaskBlock;
      if (source >= 0 && source < params_.part_tokens) use(static_cast<int>(source));
    }
  }

  TS_PORTABLE void join_piece(int token, int element) const {
    bool has_source = false;
    for_each_source(token, [&](int /*source*/) { has_source = true; });
    if (!has_source) return;

    const int64_t row = (int64_t{entry_} * params_.tokens + token) * params_.heads * params_.size;
    auto& stored = reinterpret_cast<Piece<Total>&>(static_cast<Total*>(params_.total)[row + element]);
    Piece<Total> total = stored;
    Wide sums[kWidth];
    for (int i = 0; i < kWidth; ++i) sums[i] = static_cast<Wide>(total.values[i]);

    const int head = element / params_.size;
    Shares share = {1, 1, params_.lse == nullptr ? 0 : lse(head, token)};
    for_each_source(token, [&](int source) {
      const int64_t offset =
          entry_ * params_.part_batch_stride + source * params_.part_token_stride + element;
      const auto part = reinterpret_cast<const Piece<Part>&>(static_cast<const Part*>(params_.part)[offset]);
      if (params_.lse != nullptr) share = shares(share.lse, part_lse(head, source));
      for (int i = 0; i < kWidth; ++i)
        sums[i] = sums[i] * share.total + static_cast<Wide>(part.values[i]) * share.part;
    });
    for (int i = 0; i < kWidth; ++i) total.values[i] = static_cast<Total>(sums[i]);
    stored = total;
  }

  const JoinParams& params_;
  int entry_;
  int first_;
  int count_;
};

}  // namespace tilesieve::parallel
