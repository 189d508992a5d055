// The kernel that runs each step. None depends on lengths, contents or element types.
#pragma once

#include <string_view>
#include <vector>

#include "masks/steps.h"
#include "runtime/kernel.h"

namespace tilesieve::masks {

struct Variant {
  std::string_view name;
  std::string_view header;
  std::string_view entry;

  auto operator<=>(const Variant&) const = default;
  runtime::KernelSpec spec() const;
};

template <class Step>
extern const Variant kVariant;

template <>
inline constexpr Variant kVariant<SumLengths> = {"sum_lengths", "sum_lengths.cuh", "sum_lengths"};
template <>
inline constexpr Variant kVariant<MarkStarts> = {"mark_starts", "mark_starts.cuh", "mark_starts"};
template <>
inline constexpr Variant kVariant<WriteBounds<IntervalRule>> = {"bounds.intervals", "write_bounds.cuh",
                                                                "write_bounds<IntervalRule>"};
template <>
inline constexpr Variant kVariant<WriteBounds<WindowRule>> = {"bounds.window", "write_bounds.cuh",
                                                              "write_bounds<WindowRule>"};
template <>
inline constexpr Variant kVariant<WriteBounds<DocumentRule<OffsetTable>>> = {
    "bounds.offsets", "write_bounds.cuh", "write_bounds<DocumentRule<OffsetTable>>"};
template <>
inline constexpr Variant kVariant<WriteBounds<DocumentRule<StartBitmap>>> = {
    "bounds.position_ids", "write_bounds.cuh", "write_bounds<DocumentRule<StartBitmap>>"};
template <>
inline constexpr Variant kVariant<WriteBounds<PrefixRule>> = {"bounds.prefix_lm", "write_bounds.cuh",
                                                              "write_bounds<PrefixRule>"};
template <>
inline constexpr Variant kVariant<WriteBounds<SharedPromptRule>> = {
    "bounds.shared_prompt", "write_bounds.cuh", "write_bounds<SharedPromptRule>"};
template <>
inline constexpr Variant kVariant<WriteBounds<SelectionRule>> = {"bounds.selection", "write_bounds.cuh",
                                                                 "write_bounds<SelectionRule>"};
template <>
inline constexpr Variant kVariant<CountTiles> = {"count_tiles", "count_tiles.cuh", "count_tiles"};
template <>
inline constexpr Variant kVariant<Schedule> = {"schedule", "schedule.cuh", "schedule"};
template <>
inline constexpr Variant kVariant<Expand> = {"expand", "expand.cuh", "expand_pairs"};

std::vector<runtime::KernelSpec> kernel_specs(int compute_capability);

}  // namespace tilesieve::masks
