// The compile-time variants of attention's GPU kernels.
#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "attention/problem.h"
#include "attention/sm90_params.h"
#include "runtime/kernel.h"

namespace tilesieve::attention {

struct TileShape {
  int queries;
  int keys;
};

// The sizes that a Hopper kernel multiplies. The copy engine fills smaller heads up with zeros.
struct HeadShape {
  int head_size;
  int value_size;

  auto operator<=>(const HeadShape&) const = default;

  int size() const { return std::max(head_size, value_size); }
  bool is_wide() const { return size() > 256; }
};

// Absent if no kernel takes these sizes.
std::optional<HeadShape> head_shape(int head_size, int value_size);

// The kernels of a backward pass, in order. The last is one that owns keys.
std::span<const Job> backward_jobs(HeadShape shape, ScoreForm form, bool deterministic);

// One of the Hopper kernels that multiply.
struct MainVariant {
  Job job;
  ElementType element;
  HeadShape shape;
  MaskKind mask;
  ScoreForm score_form;
  bool paired = false;  // two blocks of a cluster share each tile of the others
  int rank = 0;         // of a neighborhood's grid
  int width = 128;      // of a tile's others, the most that a warpgroup multiplies
  bool tall = false;    // a third warpgroup
  bool fp8 = false;
  bool maxima = false;

  auto operator<=>(const MainVariant&) const = default;

  bool owns_queries() const { return own_side(job) == Side::kQueries; }
  bool takes_transposed_values() const { return fp8 && paired; }
  bool can_pair() const;
  bool can_be_tall() const;
  bool can_narrow() const;

  TileShape tile() const;
  int own_rows() const { return (owns_queries() ? tile().queries : tile().keys) / blocks(); }  // of a block
  int other_rows() const { return owns_queries() ? tile().keys : tile().queries; }
  int blocks() const { return paired || shape.is_wide() ? 2 : 1; }
  unsigned threads() const;
  runtime::KernelSpec spec() const;
};

// One of the memory-bound kernels around the main ones. What it does not depend on keeps its default.
struct PassVariant {
  enum class Pass : std::uint8_t { kDelta, kParts, kDsink, kGather, kKeyless, kTranspose, kRound };

  Pass pass;
  std::optional<ElementType> element = std::nullopt;
  int query_tile = 0;
  bool on_grid = false;

  auto operator<=>(const PassVariant&) const = default;

  runtime::KernelSpec spec() const;
};

// The kernels of all but rare calls.
std::vector<runtime::KernelSpec> kernel_specs(int compute_capability);

}  // namespace tilesieve::attention
