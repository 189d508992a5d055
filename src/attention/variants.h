// The compile-time variants of attention's GPU kernels.
#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "attention/problem.h"
#include "attention/sm90_params.h"
#include "runtime/kernel.h"

namespace tilesieve::attention {

enum class Direction : std::uint8_t { kForward, kBackward };

struct TileShape {
  int queries;
  int keys;
};

// The forward or the backward kernel.
struct MainVariant {
  Direction direction;
  ElementType element;
  int head_size;
  MaskKind mask;
  ScoreForm score_form;
  bool paired = false;  // two blocks of a cluster share each K and V tile
  int rank = 0;         // of a neighborhood's grid
  int width = 128;      // of a tile's keys, how many a warpgroup multiplies in the forward pass

  auto operator<=>(const MainVariant&) const = default;

  TileShape tile() const;
  bool can_pair() const;
  int blocks() const { return paired ? 2 : 1; }
  unsigned threads() const;
  runtime::KernelSpec spec() const;
};

// One of the memory-bound kernels around the main ones. What it does not depend on keeps its default.
struct PassVariant {
  enum class Pass : std::uint8_t { kDelta, kDkv, kDsink, kGather, kKeyless };

  Pass pass;
  std::optional<ElementType> element = std::nullopt;
  int head_size = 0;
  int query_tile = 0;
  bool on_grid = false;

  auto operator<=>(const PassVariant&) const = default;

  runtime::KernelSpec spec() const;
};

// The kernels of all but rare calls.
std::vector<runtime::KernelSpec> kernel_specs(int compute_capability);

}  // namespace tilesieve::attention
