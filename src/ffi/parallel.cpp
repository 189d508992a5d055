// Exports for context parallelism.
#include "tilesieve/parallel.h"

#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/container/tuple.h>

#include "ffi/common.h"

namespace tilesieve::ffi {
namespace {

using tvm::ffi::Shape;

std::span<const std::int64_t> values(const Shape& list) { return {list.data(), list.size()}; }

template <parallel::Method kMethod>
Shape assign(const Shape& work, int ranks) {
  const std::vector<int> owners = parallel::assign(values(work), ranks, kMethod);
  return {owners.begin(), owners.end()};
}

tvm::ffi::Tuple<int, Shape> balance(const Shape& tiles, const Shape& reach, std::int64_t distinct_masks,
                                    int ranks) {
  const auto [chunk_tokens, owners] = parallel::balance(values(tiles), values(reach), distinct_masks, ranks);
  return tvm::ffi::Tuple<int, Shape>(chunk_tokens, Shape(owners.begin(), owners.end()));
}

void add(TensorView total, TensorView part, const Optional<TensorView>& blocks) {
  parallel::add(view(total), {view(part), view(blocks)}, current_stream(total.device()));
}

void merge(TensorView out, TensorView lse, TensorView part, TensorView part_lse,
           const Optional<TensorView>& blocks) {
  parallel::merge(view(out), view(lse), {view(part), view(blocks)}, view(part_lse),
                  current_stream(out.device()));
}

}  // namespace

TILESIEVE_EXPORT(parallel_add, add)
TILESIEVE_EXPORT(parallel_assign_greedy, assign<parallel::Method::kGreedy>)
TILESIEVE_EXPORT(parallel_assign_refined, assign<parallel::Method::kRefined>)
TILESIEVE_EXPORT(parallel_balance, balance)
TILESIEVE_EXPORT(parallel_merge, merge)

}  // namespace tilesieve::ffi
