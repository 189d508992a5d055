// The parts of context-parallel attention that need no transport: who takes which tokens, and joining
// results. masks::count_tiles and masks::Selection supply the work and the local masks.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "tilesieve/core.h"

namespace [[gnu::visibility("default")]] tilesieve {
namespace parallel {

enum class Method : std::uint8_t {
  kGreedy,   // from the heaviest chunk down, each to the lightest rank with room
  kRefined,  // that, then exchanges between the heaviest rank and another for as long as they help
};

// The rank of each chunk. Ranks get equally many, and each leftover goes to the one that is then lightest.
std::vector<int> assign(std::span<const std::int64_t> work, int ranks, Method method);

// `balance` expects a rank to fetch keys in rounds: first as many as it holds, then so many times that.
inline constexpr int kLaterRoundFactor = 4;

struct Balance {
  int chunk_tokens;
  std::vector<int> owners;  // of each chunk
};

// Evens out the ranks' time, which grows with their tiles and with the keys that they must fetch. Ranks get
// equally many chunks, give or take one. `tiles` and `reach` are what count_tiles gives for the queries of a
// square mask that tells so many batch entries and heads apart.
Balance balance(std::span<const std::int64_t> tiles, std::span<const std::int64_t> reach,
                std::int64_t distinct_masks, int ranks);

// Results for some of the tokens of a contiguous [batch, tokens, heads, size] total, in blocks of 128 tokens.
struct Part {
  // [batch, its tokens, heads, size], contiguous within a token. The total has this dtype, or float32.
  Tensor values;
  // Contiguous int32 [the total's blocks, n]: which blocks of the part belong to each. Other numbers, such as
  // -1, stand for none. If absent, the part has the total's tokens.
  std::optional<Tensor> blocks;
};

// Each total is rounded once, and the order of its terms is fixed.
void add(const Tensor& total, const Part& part, Stream stream);

// Turns an attention's out and lse into those over the part's keys too. Both lses are contiguous
// [batch, heads, tokens], in float32, or in float64 beside float64.
void merge(const Tensor& out, const Tensor& lse, const Part& part, const Tensor& part_lse, Stream stream);

}  // namespace parallel
}  // namespace tilesieve
