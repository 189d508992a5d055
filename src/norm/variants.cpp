#include "norm/variants.h"

#include <algorithm>
#include <array>
#include <set>

#include "norm/gpu_plan.h"
#include "runtime/check.h"
#include "runtime/spelling.h"

namespace tilesieve::norm {
namespace {

using runtime::concat;
using runtime::spell;
using runtime::Spelling;

bool is_poly(Pass pass) { return pass >= Pass::kPolyForward; }

// The label, and the type in C++.
std::pair<std::string, std::string> spell_operator(const Operator& op) {
  constexpr std::array<Spelling, 4> kPasses = {{{"rms_forward", "RmsForward"},
                                                {"rms_backward", "RmsBackward"},
                                                {"poly_forward", "PolyForward"},
                                                {"poly_backward", "PolyBackward"}}};
  const auto [label, code] = kPasses.at(static_cast<std::size_t>(op.pass));
  if (is_poly(op.pass)) {
    return {concat(label, op.partnered ? "_gated" : "", op.clamped ? "_clamped" : ""),
            concat(code, "<float, Parameter, ", op.partnered, ", ", op.clamped, '>')};
  }
  const bool backward = op.pass == Pass::kRmsBackward;
  return {concat(label, op.partnered ? "_add" : "", backward && !op.learns ? "_frozen" : ""),
          concat(code, "<float, ", op.partnered, backward ? concat(", ", op.learns) : "", '>')};
}

std::vector<Operator> usual_operators(ElementType element, ElementType parameter) {
  using enum Pass;
  std::vector<Operator> operators;
  for (const Pass pass : {kRmsForward, kRmsBackward, kPolyForward, kPolyBackward}) {
    for (const bool partnered : {false, true})
      operators.push_back({pass, element, parameter, partnered, false, pass == kRmsBackward});
    if (is_poly(pass)) operators.push_back({pass, element, parameter, true, true});
  }
  return operators;
}

}  // namespace

runtime::KernelSpec SweepVariant::spec() const {
  constexpr std::array<std::string_view, 4> kReaches = {"lanes", "warps", "cluster", "streamed"};
  const auto& [reach, lanes, elements, piece_bytes, stages, registers] = shape;
  const auto [label, code] = spell_operator(op);
  const bool clustered = reach == Reach::kCluster;
  return {
      .name = concat("norm_", label, '.', spell(op.element).label, op.parameter != op.element ? "_fp32" : "",
                     '.', kReaches.at(static_cast<std::size_t>(reach)), lanes, 'x', elements, 'x', stages,
                     piece_bytes != 16 ? concat(".piece", piece_bytes) : ""),
      .source = concat("#include \"norm/", is_poly(op.pass) ? "poly" : "rms", ".h\"\n",  //
                       "#include \"norm/sweep.cuh\"\n",                                  //
                       clustered ? "#include \"norm/sm90_cluster_sums.cuh\"\n" : "",     //
                       "using namespace tilesieve;\nusing namespace norm;\n",            //
                       "struct Config {\n",                                              //
                       "  using Element = ", spell(op.element).code, ";\n",              //
                       "  using Parameter = ", spell(op.parameter).code, ";\n",          //
                       "  using Operator = ", code, ";\n",                               //
                       "  using Blocks = ", clustered ? "ClusterSums" : "OneBlock", ";\n",
                       "  static constexpr TeamShape kShape = {Reach{", static_cast<int>(reach), "}, ", lanes,
                       ", ", elements, ", ", piece_bytes, ", ", stages, ", ", registers, "};\n};\n"),
      .entry = "tilesieve::norm::sweep<Config>"};
}

runtime::KernelSpec SumVariant::spec() const {
  return {.name = concat("norm_sum_terms.", spell(type).label),
          .source = "#include \"norm/sum_terms.cuh\"\nusing namespace tilesieve;\n",
          .entry = concat("tilesieve::norm::sum_terms<", spell(type).code, '>')};
}

std::vector<runtime::KernelSpec> kernel_specs(int compute_capability) {
  using enum ElementType;
  const Chip chip = {compute_capability, 1, runtime::max_shared_bytes(compute_capability)};
  std::set<SweepVariant> variants;
  for (const ElementType parameter : {kBFloat16, kFloat32}) {
    for (const Operator& op : usual_operators(kBFloat16, parameter)) {
      for (const int width : {128, 1280, 4096, 65536})
        variants.insert({op, make_plan(op, 1, width, 16, chip).shape});
    }
  }
  std::vector<runtime::KernelSpec> specs(variants.size());
  std::ranges::transform(variants, specs.begin(), &SweepVariant::spec);
  for (const ElementType type : {kBFloat16, kFloat16, kFloat32}) specs.push_back(SumVariant{type}.spec());
  return specs;
}

}  // namespace tilesieve::norm
