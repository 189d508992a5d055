#include "attention/warp_variants.h"

#include <algorithm>
#include <array>
#include <set>

#include "attention/spelling.h"
#include "attention/widening.h"
#include "runtime/check.h"

namespace tilesieve::attention::warp {
namespace {

using runtime::concat;

constexpr int kSmRegisters = 64 << 10;
constexpr int kMostResultColumns = 256;
constexpr int kWidestUsualHead = 576;  // up to which even a kernel that waits for each stage beats a refusal

struct SweepSpelling {
  std::string_view label;
  std::string_view header;
  std::string_view kernel;
};

SweepSpelling spell_sweep(Sweep sweep) {
  constexpr std::array<SweepSpelling, 6> kSweeps = {{{"forward", "forward", "forward"},
                                                     {"dq", "backward", "query_gradient"},
                                                     {"dkv", "backward", "key_gradient"},
                                                     {"to_slots", "window_product", "window_product"},
                                                     {"to_queries", "window_product", "window_product"},
                                                     {"to_keys", "window_product", "window_product"}}};
  return kSweeps.at(static_cast<std::size_t>(sweep));
}

int result_columns(Sweep sweep, int head_size, int value_size) {
  if (sweep == Sweep::kForward) return value_size;
  if (sweep == Sweep::kKeyGradient) return head_size + value_size;
  return sweep == Sweep::kToSlots ? 0 : head_size;
}

// Of a thread, for the results and a chunk's scores.
int sum_registers(const SweepShape& shape) {
  const bool two_kinds_of_score = shape.sweep == Sweep::kQueryGradient || shape.sweep == Sweep::kKeyGradient;
  const int results = result_columns(shape.sweep, shape.head_size, shape.value_size) / shape.slices;
  return shape.warp_tiles * (results + (two_kinds_of_score ? 2 : 1) * shape.chunk) / 2 / shape.sharers();
}

// For addresses, operands and the walk.
int other_registers(const Demand& demand) {
  return 60 + (demand.rank > 0 ? 8 * demand.rank - 8 : 0) + (demand.biased ? 24 : 0) +
         (demand.records_maxima ? 16 : 0) + (demand.element == ElementType::kFloat32 ? 40 : 0) +
         (demand.piece_bytes < 16 ? 24 : 0);
}

int blocks_with(int registers, const SweepShape& shape) {
  return std::max(kSmRegisters / shape.threads() / registers, 1);
}

// Additions to dQ are in inverse proportion to a block's keys, hence eight warps.
constexpr SweepShape kSummingDq = {.sweep = Sweep::kKeyGradient,
                                   .element_bytes = 2,
                                   .piece_bytes = 16,
                                   .head_size = DqSquares::kChannels,
                                   .value_size = DqSquares::kChannels,
                                   .slices = 1,
                                   .warps = 8,
                                   .warp_tiles = 2,
                                   .chunk = DqSquares::kQueries,
                                   .resident = 1,
                                   .paired = true,
                                   .sums_dq = true};

// From the quickest to the smallest. Two tiles to a warp halve its reads of shared memory, but widen its run.
std::vector<SweepShape> candidates(const Demand& demand) {
  if (demand.sums_dq) return {kSummingDq};
  const int element_bytes = runtime::element_bytes(demand.element);
  const int slices = std::max(
      ceil_div(result_columns(demand.sweep, demand.head_size, demand.value_size), kMostResultColumns), 1);
  const auto padded = [&](int size) { return std::max(ceil_div(size, 16 * slices), 1) * 16 * slices; };
  const bool long_runs =
      !demand.narrow && !demand.biased && element_bytes == 2 && demand.sweep < Sweep::kToSlots;
  // Up to a size of 64, one warp has room for two tiles of both gradients.
  const bool may_pair = demand.sweep == Sweep::kKeyGradient && demand.rank == 0 && slices == 1 &&
                        demand.head_size > 64 && padded(demand.head_size) == padded(demand.value_size);
  std::vector<SweepShape> shapes;
  for (const auto [warps, warp_tiles, chunk] : std::initializer_list<std::array<int, 3>>{
           {4, 2, 64}, {4, 2, 32}, {4, 1, 64}, {4, 1, 32}, {4, 1, 16}, {2, 1, 16}, {1, 1, 16}}) {
    SweepShape shape = {.sweep = demand.sweep,
                        .element_bytes = element_bytes,
                        .piece_bytes = demand.piece_bytes,
                        .head_size = padded(demand.head_size),
                        .value_size = padded(demand.value_size),
                        .slices = slices,
                        .warps = warps,
                        .warp_tiles = warp_tiles,
                        .chunk = chunk,
                        .resident = 1,
                        .biased = demand.biased};
    shape.paired = may_pair && warp_tiles > 1 && chunk > 32;
    const int registers = sum_registers(shape) + other_registers(demand);
    if (((warp_tiles > 1 || chunk > 32) && !long_runs) || (registers > 255 && chunk > 16)) continue;
    // Only many blocks in flight hide the latency of a few short stages.
    if (demand.narrow) shape.resident = blocks_with(registers, shape);
    shapes.push_back(shape);
  }
  if (std::max(demand.head_size, demand.value_size) <= kWidestUsualHead) {
    shapes.push_back(shapes.back());
    shapes.back().one_buffer = true;
  }
  return shapes;
}

}  // namespace

runtime::KernelSpec SweepVariant::spec() const {
  const auto& [sweep, element_bytes, piece_bytes, head_size, value_size, slices, warps, warp_tiles, chunk,
               resident, biased, one_stage, paired, one_buffer, sums_dq] = shape;
  const SweepSpelling words = spell_sweep(sweep);
  const std::string walk = mask == MaskKind::kNeighborhood
                               ? concat("SpanWalk<", rank)
                               : concat("TileWalk<", spell(mask).code, "<kSweepMaskTile, kSweepMaskTile>");
  std::string name = concat("attention_warp_", words.label, '.', spell(element).label, ".d", head_size);
  if (value_size != head_size) name += concat(".v", value_size);
  name += concat('.', spell(mask).label, rank > 0 ? concat(rank) : "",
                 biased ? ".bias" : spell(score_form).label);
  if (records_maxima) name += ".maxima";
  if (piece_bytes != 16) name += concat(".piece", piece_bytes);
  return {
      .name = concat(name, ".t", shape.own_rows(), 'x', chunk, one_stage ? ".one_stage" : "",
                     paired ? ".paired" : "", one_buffer ? ".one_buffer" : "", sums_dq ? ".dq" : ""),
      .source = concat("#include \"attention/sm80_", words.header, ".cuh\"\n",  //
                       "#include \"masks/dense.h\"\n",                          //
                       "#include \"masks/intervals.h\"\n",                      //
                       "using namespace tilesieve;\n",                          //
                       "struct Config {\n",                                     //
                       "  static constexpr SweepShape kShape = {Sweep{", static_cast<int>(sweep), "}, ",
                       element_bytes, ", ", piece_bytes, ", ", head_size, ", ", value_size, ", ", slices,
                       ", ", warps, ", ", warp_tiles, ", ", chunk, ", ", resident, ", ", biased, ", ",
                       one_stage, ", ", paired, ", ", one_buffer, ", ", sums_dq, "};\n",    //
                       "  using Element = ", spell(element).code, ";\n",                    //
                       "  using Walk = ", walk, ", kShape>;\n",                             //
                       "  static constexpr bool kRecordsMaxima = ", records_maxima, ";\n",  //
                       "  static constexpr auto kScoreForm = ScoreForm::", spell(score_form).code, ";\n};\n"),
      .entry = concat("tilesieve::sm80_", words.kernel, "<Config>")};
}

bool can_sum_dq(const Demand& demand, int max_shared_bytes) {
  const auto fills_the_rows = [](int size) { return ceil_div(size, 16) * 16 == DqSquares::kChannels; };
  return demand.sweep == Sweep::kKeyGradient && demand.mask != MaskKind::kNeighborhood &&
         runtime::element_bytes(demand.element) == 2 && fills_the_rows(demand.head_size) &&
         fills_the_rows(demand.value_size) && kSummingDq.shared_bytes(kSummingDq.chunk) <= max_shared_bytes;
}

SweepVariant variant_for(const Demand& demand, int max_shared_bytes) {
  const std::vector<SweepShape> shapes = candidates(demand);
  const auto bytes = [](const SweepShape& shape) {
    return shape.shared_bytes(std::max(shape.chunk, shape.fetched_rows()));
  };
  auto best = std::ranges::find_if(shapes, [&](const SweepShape& shape) {
    return shape.chunk > 16 && 2 * bytes(shape) <= max_shared_bytes;
  });
  if (best == shapes.end())
    best = std::ranges::find_if(shapes,
                                [&](const SweepShape& shape) { return bytes(shape) <= max_shared_bytes; });
  runtime::require<Unsupported>(best != shapes.end(), "a head size of ", demand.head_size,
                                " and a value size of ", demand.value_size, " in ", demand.element, " need ",
                                bytes(shapes.back()), " bytes of shared memory, but this GPU has ",
                                max_shared_bytes);
  return {*best, demand.element, demand.mask, demand.rank, demand.score_form, demand.records_maxima};
}

SweepShape in_one_stage(SweepShape shape, const Demand& demand) {
  constexpr int kWalkRegisters = 16;  // which are free once the stage has its labels
  shape.one_stage = true;
  if (!demand.biased)
    shape.resident = blocks_with(sum_registers(shape) + other_registers(demand) - kWalkRegisters, shape);
  return shape;
}

std::vector<runtime::KernelSpec> kernel_specs(int compute_capability) {
  using enum ElementType;
  using enum MaskKind;
  const int shared_bytes = runtime::max_shared_bytes(compute_capability);
  std::set<SweepVariant> variants;
  const auto add = [&](std::initializer_list<Sweep> sweeps, Demand demand) {
    for (const Sweep sweep : sweeps) {
      demand.sweep = sweep;
      demand.value_size = demand.head_size;
      SweepVariant variant = variant_for(demand, shared_bytes);
      if (demand.narrow) variant.shape = in_one_stage(variant.shape, demand);
      variants.insert(variant);
      Demand summing = demand;
      summing.sums_dq = true;
      if (can_sum_dq(demand, shared_bytes)) variants.insert(variant_for(summing, shared_bytes));
    }
  };
  const auto fused = {Sweep::kForward, Sweep::kQueryGradient, Sweep::kKeyGradient};
  for (const ElementType element : {kBFloat16, kFloat16}) {
    for (const int size : {64, 128}) {
      for (const MaskKind mask : {kDense, kCausal, kIntervals})
        add(fused, {.element = element, .head_size = size, .mask = mask});
    }
    const Demand image = {
        .element = element, .head_size = 32, .mask = kNeighborhood, .rank = 2, .narrow = true};
    Demand biased = image;
    biased.biased = true;
    biased.score_form = ScoreForm::kPrescaled;
    add(fused, image);
    add(fused, biased);
    add({Sweep::kToSlots, Sweep::kToQueries, Sweep::kToKeys}, image);
    add(fused, {.element = element, .head_size = 128, .mask = kNeighborhood, .rank = 3});
  }
  add(fused, {.element = kFloat32, .head_size = 32, .mask = kNeighborhood, .rank = 2, .narrow = true});
  add({Sweep::kForward}, {.element = kBFloat16, .head_size = 128, .mask = kCausal, .records_maxima = true});

  std::vector<runtime::KernelSpec> specs = {WidenVariant::spec()};
  std::ranges::transform(variants, std::back_inserter(specs), &SweepVariant::spec);
  return specs;
}

}  // namespace tilesieve::attention::warp
