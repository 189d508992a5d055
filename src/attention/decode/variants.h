// The compile-time variants of the decoding kernels.
#pragma once

#include <compare>
#include <optional>
#include <vector>

#include "attention/decode/params.h"
#include "runtime/element_type.h"
#include "runtime/kernel.h"

namespace tilesieve::attention::decode {

// What a call asks of a block.
struct Demand {
  ElementType element;
  int head_size;
  int value_size;
  int pack_rows;
  bool shared_kv = false;
  int piece_bytes = 16;
};

// Absent if even the smallest stage of such wide heads is too much for one block.
std::optional<BlockShape> shape_for(const Demand& demand, int max_shared_bytes);

// On one SM.
int resident_blocks(const BlockShape& shape, int max_shared_bytes);

struct AttendVariant {
  BlockShape shape;
  ElementType element;
  bool masked;
  ScoreForm score_form;
  bool records_maxima = false;

  auto operator<=>(const AttendVariant&) const = default;
  runtime::KernelSpec spec() const;
};

struct SurveyVariant {
  auto operator<=>(const SurveyVariant&) const = default;
  static runtime::KernelSpec spec();
};

struct MergeVariant {
  ElementType element;

  auto operator<=>(const MergeVariant&) const = default;
  runtime::KernelSpec spec() const;
};

// Those of the commonest calls. Any head size has kernels, so there are too many to list.
std::vector<runtime::KernelSpec> kernel_specs(int compute_capability);

}  // namespace tilesieve::attention::decode
