// An explanation, as the exports of masked and neighborhood attention return it.
#pragma once

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/string.h>

#include "attention/checks.h"
#include "attention/explanation.h"
#include "attention/neighborhood_checks.h"

namespace tilesieve::ffi {

// The picture of the visible pairs, and then each kernel in the order of Python's KernelPlan.
template <class Inputs>
tvm::ffi::Array<tvm::ffi::Any> explain(const Inputs& inputs, bool deterministic, int cells) {
  using tvm::ffi::Shape;
  const auto [visible, kernels] =
      attention::explain(attention::checked_problem(inputs), deterministic, cells);
  tvm::ffi::Array<tvm::ffi::Any> all = {Shape(visible)};
  for (const auto& [backend, name, backward, alternative, own, tile, query_box, key_box, census] : kernels) {
    all.push_back(tvm::ffi::Array<tvm::ffi::Any>{
        backend, name, backward, alternative, own == Side::kQueries, tile.queries, tile.keys,
        Shape(query_box), Shape(key_box), census.full, census.partial, census.skipped, census.multiplied,
        Shape(census.in_full_tiles), Shape(census.in_partial_tiles)});
  }
  return all;
}

}  // namespace tilesieve::ffi
