#include "attention/variants.h"

#include <array>
#include <set>
#include <string>
#include <string_view>

#include "attention/spelling.h"
#include "attention/warp_variants.h"
#include "runtime/check.h"

namespace tilesieve::attention {
namespace {

using runtime::concat;
using Pass = PassVariant::Pass;

std::string_view pass_name(Pass pass) {
  constexpr std::array<std::string_view, 5> kPasses = {"delta", "dkv", "dsink", "gather", "keyless"};
  return kPasses.at(static_cast<std::size_t>(pass));
}

}  // namespace

// A pair visits the union of its blocks' tiles, which only plain masks are known to keep small. Small heads
// move too few bytes to gain.
bool MainVariant::can_pair() const {
  return direction == Direction::kForward && head_size == 128 &&
         (mask == MaskKind::kDense || mask == MaskKind::kCausal);
}

TileShape MainVariant::tile() const {
  if (direction == Direction::kBackward) return {head_size == 64 ? 128 : 64, 128};
  // Small heads leave the softmax more work than the tensor cores, which a third warpgroup helps to hide. It
  // leaves too few registers for a softcap, and a box's slots must be a power of two.
  const bool tall =
      head_size == 64 && score_form != ScoreForm::kSoftcapped && mask != MaskKind::kNeighborhood;
  return {tall ? 192 : 128 * blocks(), 128};
}

unsigned MainVariant::threads() const {
  const int consumer_rows = direction == Direction::kForward ? tile().queries / blocks() : tile().keys;
  return static_cast<unsigned>(128 + 2 * consumer_rows);  // a producer warpgroup, and one for every 64 rows
}

runtime::KernelSpec MainVariant::spec() const {
  const std::string_view pass = direction == Direction::kForward ? "forward" : "backward";
  const auto [queries, keys] = tile();
  const std::string axes = rank > 0 ? concat(rank) : "";
  return {
      .name =
          concat("attention_", pass, '.', spell(element).label, ".d", head_size, '.', spell(mask).label, axes,
                 spell(score_form).label, paired ? ".paired" : "", width < keys ? concat(".w", width) : ""),
      .source = concat("#include \"attention/sm90_", pass, ".cuh\"\n",    //
                       "#include \"masks/dense.h\"\n",                    //
                       "#include \"masks/intervals.h\"\n",                //
                       "using namespace tilesieve;\n",                    //
                       "struct Config {\n",                               //
                       "  using Element = ", spell(element).code, ";\n",  //
                       "  using Mask = ", spell(mask).code, '<', queries, ", ", keys, rank > 0 ? ", " : "",
                       axes, ">;\n",                                             //
                       "  static constexpr int kHeadSize = ", head_size, ";\n",  //
                       "  static constexpr int kWidth = ", width, ";\n",         //
                       "  static constexpr auto kScoreForm = ScoreForm::", spell(score_form).code, ";\n};\n"),
      .entry = concat("tilesieve::sm90_", pass, "<Config>"),
  };
}

runtime::KernelSpec PassVariant::spec() const {
  std::string name = concat("attention_", pass_name(pass));
  std::string entry = "tilesieve::" + name;
  std::string arguments;
  const auto add = [&](const std::string& label, const std::string& code) {
    name += '.' + label;
    arguments += (arguments.empty() ? "<" : ", ") + code;
  };
  if (element) add(concat(spell(*element).label), concat(spell(*element).code));
  if (head_size != 0) add(concat('d', head_size), concat(head_size));
  if (query_tile != 0) add(concat('q', query_tile), concat(query_tile));
  if (on_grid) add("grid", "tilesieve::NeighborhoodParams");
  if (!arguments.empty()) entry += arguments + '>';
  return {name, concat("#include \"attention/", pass_name(pass), ".cuh\"\n"), entry};
}

std::vector<runtime::KernelSpec> kernel_specs(int compute_capability) {
  std::vector<runtime::KernelSpec> specs = warp::kernel_specs(compute_capability);
  std::set<PassVariant> passes = {{.pass = Pass::kDsink, .query_tile = 1}};
  const auto add = [&](MainVariant variant) {
    const auto [direction, element, size, mask, form, paired, rank, width] = variant;
    specs.push_back(variant.spec());
    variant.paired = true;
    if (variant.can_pair()) specs.push_back(variant.spec());
    if (direction == Direction::kForward) return;
    const int queries = variant.tile().queries;
    passes.insert({{.pass = Pass::kKeyless},
                   {.pass = Pass::kGather, .head_size = size},
                   {Pass::kDkv, element, size},
                   {Pass::kDelta, element, size, queries, rank > 0},
                   {.pass = Pass::kDsink, .query_tile = queries}});
  };
  const auto add_masks = [&](Direction direction, ElementType element, int size) {
    for (const ScoreForm form : {ScoreForm::kScaled, ScoreForm::kSoftcapped, ScoreForm::kPrescaled}) {
      for (const MaskKind mask : {MaskKind::kDense, MaskKind::kCausal, MaskKind::kIntervals})
        add({direction, element, size, mask, form});
    }
    for (const int rank : {1, 2, 3})
      add({direction, element, size, MaskKind::kNeighborhood, ScoreForm::kScaled, false, rank});
    if (direction == Direction::kForward)
      add({direction, element, size, MaskKind::kNeighborhood, ScoreForm::kScaled, false, 2, 96});
  };
  if (compute_capability == 90) {
    for (const Direction direction : {Direction::kForward, Direction::kBackward}) {
      for (const ElementType element : {ElementType::kBFloat16, ElementType::kFloat16}) {
        for (const int size : {128, 64}) add_masks(direction, element, size);
      }
    }
  }
  for (const PassVariant& pass : passes) specs.push_back(pass.spec());
  return specs;
}

}  // namespace tilesieve::attention
