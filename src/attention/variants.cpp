#include "attention/variants.h"

#include <array>
#include <set>
#include <string>
#include <string_view>

#include "runtime/check.h"

namespace tilesieve::attention {
namespace {

using runtime::concat;
using Pass = PassVariant::Pass;

// How a choice reads in a kernel's name and in its source.
struct Spelling {
  std::string_view label;
  std::string_view code;
};

Spelling spell(ElementType element) {
  return element == ElementType::kFloat16 ? Spelling{"fp16", "Float16"} : Spelling{"bf16", "BFloat16"};
}

Spelling spell(MaskKind mask) {
  constexpr std::array<Spelling, 3> kMasks = {
      {{"dense", "DenseMask"}, {"causal", "CausalMask"}, {"intervals", "IntervalMask"}}};
  return kMasks.at(static_cast<std::size_t>(mask));
}

Spelling spell(ScoreForm form) {
  constexpr std::array<Spelling, 3> kForms = {
      {{"", "kScaled"}, {".prescaled", "kPrescaled"}, {".softcap", "kSoftcapped"}}};
  return kForms.at(static_cast<std::size_t>(form));
}

std::string_view spell(Pass pass) {
  constexpr std::array<std::string_view, 5> kPasses = {"delta", "dkv", "dsink", "gather", "keyless"};
  return kPasses.at(static_cast<std::size_t>(pass));
}

}  // namespace

// A pair visits the union of its blocks' tiles, which only plain masks are known to keep small. Small heads
// move too few bytes to gain.
bool MainVariant::can_pair() const {
  return direction == Direction::kForward && head_size == 128 && mask != MaskKind::kIntervals;
}

TileShape MainVariant::tile() const {
  if (direction == Direction::kBackward) return {head_size == 64 ? 128 : 64, 128};
  // Small heads leave the softmax more work than the tensor cores, which a third warpgroup helps to hide. It
  // leaves too few registers for a softcap.
  return {head_size == 64 && score_form != ScoreForm::kSoftcapped ? 192 : 128 * blocks(), 128};
}

unsigned MainVariant::threads() const {
  const int consumer_rows = direction == Direction::kForward ? tile().queries / blocks() : tile().keys;
  return static_cast<unsigned>(128 + 2 * consumer_rows);  // a producer warpgroup, and one for every 64 rows
}

runtime::KernelSpec MainVariant::spec() const {
  const std::string_view pass = direction == Direction::kForward ? "forward" : "backward";
  const auto [queries, keys] = tile();
  return {
      .name = concat("attention_", pass, '.', spell(element).label, ".d", head_size, '.', spell(mask).label,
                     spell(score_form).label, paired ? ".paired" : ""),
      .source = concat("#include \"attention/sm90_", pass, ".cuh\"\n",                         //
                       "#include \"masks/dense.h\"\n",                                         //
                       "#include \"masks/intervals.h\"\n",                                     //
                       "using namespace tilesieve;\n",                                         //
                       "struct Config {\n",                                                    //
                       "  using Element = ", spell(element).code, ";\n",                       //
                       "  using Mask = ", spell(mask).code, '<', queries, ", ", keys, ">;\n",  //
                       "  static constexpr int kHeadSize = ", head_size, ";\n",                //
                       "  static constexpr auto kScoreForm = ScoreForm::", spell(score_form).code, ";\n};\n"),
      .entry = concat("tilesieve::sm90_", pass, "<Config>"),
  };
}

runtime::KernelSpec PassVariant::spec() const {
  std::string name = concat("attention_", spell(pass));
  std::string entry = "tilesieve::" + name;
  std::string arguments;
  const auto add = [&](const std::string& label, const std::string& code) {
    name += '.' + label;
    arguments += (arguments.empty() ? "<" : ", ") + code;
  };
  if (element) add(concat(spell(*element).label), concat("tilesieve::", spell(*element).code));
  if (head_size != 0) add(concat('d', head_size), concat(head_size));
  if (query_tile != 0) add(concat('q', query_tile), concat(query_tile));
  if (!arguments.empty()) entry += arguments + '>';
  return {name, concat("#include \"attention/", spell(pass), ".cuh\"\n"), entry};
}

std::vector<runtime::KernelSpec> kernel_specs(int compute_capability) {
  if (compute_capability != 90) return {};
  std::vector<runtime::KernelSpec> specs;
  std::set<PassVariant> passes = {{.pass = Pass::kKeyless}};
  for (const ElementType element : {ElementType::kBFloat16, ElementType::kFloat16}) {
    for (const int size : {128, 64}) {
      passes.insert({{.pass = Pass::kGather, .head_size = size}, {Pass::kDkv, element, size}});
      for (const MaskKind mask : {MaskKind::kDense, MaskKind::kCausal, MaskKind::kIntervals}) {
        for (const ScoreForm form : {ScoreForm::kScaled, ScoreForm::kSoftcapped, ScoreForm::kPrescaled}) {
          const MainVariant backward{Direction::kBackward, element, size, mask, form};
          const int queries = backward.tile().queries;
          MainVariant forward{Direction::kForward, element, size, mask, form};
          specs.push_back(forward.spec());
          forward.paired = true;
          if (forward.can_pair()) specs.push_back(forward.spec());
          specs.push_back(backward.spec());
          passes.insert(
              {{Pass::kDelta, element, size, queries}, {.pass = Pass::kDsink, .query_tile = queries}});
        }
      }
    }
  }
  for (const PassVariant& pass : passes) specs.push_back(pass.spec());
  return specs;
}

}  // namespace tilesieve::attention
