#include "attention/decode/variants.h"

#include <algorithm>

#include "attention/spelling.h"
#include "runtime/check.h"

namespace tilesieve::attention::decode {
namespace {

using runtime::concat;

constexpr int kMostSliceBytes = 512;  // whose sums take half of a thread's registers, in 16 bits
constexpr int kMostRowWarps = 4;
constexpr int kMostStages = 4;
constexpr int kReservedSharedBytes = 1 << 10;  // by the driver, for each block

constexpr std::string_view kNamespace = "tilesieve::attention::decode";

// The columns, which no choice of rows or stages changes.
BlockShape columns_for(const Demand& demand) {
  const int element_bytes = runtime::element_bytes(demand.element);
  const auto padded = [&](int size) {
    const int line = kLineBytes / element_bytes;
    return ceil_div(size, line) * line;
  };
  const int slices = ceil_div(padded(demand.value_size), kMostSliceBytes / element_bytes);
  const int slice_columns = ceil_div(padded(demand.value_size), 16 * slices) * 16;
  return {.element_bytes = element_bytes,
          .piece_bytes = demand.piece_bytes,
          .head_columns = padded(demand.head_size),
          .slice_columns = slice_columns,
          .slices = slices,
          .shared_kv = demand.shared_kv && slices * slice_columns <= padded(demand.head_size)};
}

BlockShape with_spare_stages(BlockShape shape, int max_shared_bytes) {
  const int blocks = resident_blocks(shape, max_shared_bytes);
  for (BlockShape deeper = shape;
       ++deeper.stages <= kMostStages && resident_blocks(deeper, max_shared_bytes) == blocks;)
    shape = deeper;
  return shape;
}

}  // namespace

int resident_blocks(const BlockShape& shape, int max_shared_bytes) {
  const std::int64_t fitting =
      (max_shared_bytes + kReservedSharedBytes) / (shape.shared_bytes() + kReservedSharedBytes);
  return std::min(static_cast<int>(fitting), kMostAttendingThreads / shape.threads());
}

// More rows in a block read the cache fewer times, and longer steps read Q from shared memory fewer times.
std::optional<BlockShape> shape_for(const Demand& demand, int max_shared_bytes) {
  BlockShape shape = columns_for(demand);
  for (const int stages : {2, 1}) {
    for (int row_warps = kMostRowWarps; row_warps > 0; row_warps /= 2) {
      if (row_warps > 1 && demand.pack_rows <= 16 * row_warps / 2) continue;
      for (const int step_keys : {32, 16}) {
        shape.row_warps = row_warps;
        shape.step_keys = step_keys;
        shape.stages = stages;
        if (resident_blocks(shape, max_shared_bytes) > 0) return with_spare_stages(shape, max_shared_bytes);
      }
    }
  }
  return std::nullopt;
}

runtime::KernelSpec AttendVariant::spec() const {
  const auto& [element_bytes, piece_bytes, head_columns, slice_columns, slices, row_warps, step_keys, stages,
               shared_kv] = shape;
  std::string name = concat("decode.", spell(element).label, ".d", head_columns);
  if (slices * slice_columns != head_columns) name += concat('v', slices * slice_columns);
  name += concat(shared_kv ? "shared" : "", masked ? ".intervals" : "", spell(score_form).label);
  if (records_maxima) name += ".maxima";
  if (piece_bytes != 16) name += concat(".piece", piece_bytes);
  return {.name = concat(name, ".t", shape.rows(), 'x', step_keys, 'x', stages),
          .source = concat("#include \"attention/decode/sm80_attend.cuh\"\n",                          //
                           "struct Config {\n",                                                        //
                           "  static constexpr ", kNamespace, "::BlockShape kShape = {",               //
                           element_bytes, ", ", piece_bytes, ", ", head_columns, ", ", slice_columns,  //
                           ", ", slices, ", ", row_warps, ", ", step_keys, ", ", stages, ", ", shared_kv,
                           "};\n",                                                              //
                           "  using Element = ", spell(element).code, ";\n",                    //
                           "  static constexpr bool kMasked = ", masked, ";\n",                 //
                           "  static constexpr bool kRecordsMaxima = ", records_maxima, ";\n",  //
                           "  static constexpr auto kScoreForm = tilesieve::ScoreForm::",
                           spell(score_form).code, ";\n};\n"),
          .entry = concat(kNamespace, "::sm80_attend<Config>")};
}

runtime::KernelSpec SurveyVariant::spec() {
  return {"decode_survey", "#include \"attention/decode/survey.cuh\"\n", concat(kNamespace, "::survey")};
}

runtime::KernelSpec MergeVariant::spec() const {
  return {concat("decode_merge.", spell(element).label), "#include \"attention/decode/merge.cuh\"\n",
          concat(kNamespace, "::merge<", spell(element).code, '>')};
}

std::vector<runtime::KernelSpec> kernel_specs(int compute_capability) {
  std::vector<runtime::KernelSpec> specs = {SurveyVariant::spec()};
  for (const ElementType element : {ElementType::kBFloat16, ElementType::kFloat16}) {
    const auto add = [&](const Demand& demand, bool masked, bool records_maxima = false) {
      const BlockShape shape = *shape_for(demand, runtime::max_shared_bytes(compute_capability));
      specs.push_back(AttendVariant{shape, element, masked, ScoreForm::kScaled, records_maxima}.spec());
    };
    specs.push_back(MergeVariant{element}.spec());
    for (const int size : {64, 128, 256}) {
      for (const bool masked : {false, true}) add({element, size, size, 16}, masked);
    }
    add({element, 128, 128, 16}, false, /*records_maxima=*/true);
    add({element, 128, 128, 64}, false);
    add({element, 192, 128, 16}, false);
    add({element, 576, 512, 128, true}, false);
  }
  return specs;
}

}  // namespace tilesieve::attention::decode
