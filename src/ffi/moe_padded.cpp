// Exports for the experts' operators in the padded layout, and for those that send tokens to other ranks.
// Each runs where its first tensor lies.
#include <tvm/ffi/container/tuple.h>

#include "ffi/common.h"
#include "moe/padded/operators.h"
#include "moe/parallel/operators.h"

namespace tilesieve::ffi {
namespace {

namespace padded = moe::padded;
namespace parallel = moe::parallel;

// How Python passes each kind of argument.
template <class T>
struct Passed {
  using Type = T;
  static T convert(T value) { return value; }
};

template <>
struct Passed<const Tensor&> {
  using Type = const TensorView&;
  static Tensor convert(Type tensor) { return view(tensor); }
};

template <>
struct Passed<const padded::MaybeTensor&> {
  using Type = const Optional<TensorView>&;
  static padded::MaybeTensor convert(Type tensor) { return view(tensor); }
};

template <>
struct Passed<const GatedActivation&> {
  using Type = const tvm::ffi::Tuple<bool, double, double>&;  // (situ, beta, linear_beta)
  static GatedActivation convert(Type activation) {
    using enum GatedActivation::Kind;
    return {activation.get<0>() ? kSitu : kSilu, static_cast<float>(activation.get<1>()),
            static_cast<float>(activation.get<2>())};
  }
};

template <auto Function>
struct Operator;

template <class Result, class... Rest, Result (*Function)(const padded::Call&, const Tensor&, Rest...)>
struct Operator<Function> {
  static Result call(const TensorView& first, typename Passed<Rest>::Type... rest) {
    const DLDevice device = moe::checked_device("the first tensor", view(first));
    return Function({device, current_stream(device)}, view(first), Passed<Rest>::convert(rest)...);
  }
};

}  // namespace

#define TILESIEVE_EXPORT_PADDED(name) TILESIEVE_EXPORT(moe_padded_##name, Operator<padded::name>::call)

TILESIEVE_EXPORT_PADDED(activate)
TILESIEVE_EXPORT_PADDED(combine)
TILESIEVE_EXPORT_PADDED(multiply)
TILESIEVE_EXPORT_PADDED(multiply_gated)
TILESIEVE_EXPORT_PADDED(plan)
TILESIEVE_EXPORT_PADDED(quantize)
TILESIEVE_EXPORT_PADDED(quantize_rows)
TILESIEVE_EXPORT_PADDED(scatter_codes)
TILESIEVE_EXPORT_PADDED(scatter_listed)
TILESIEVE_EXPORT_PADDED(scatter_planned)
TILESIEVE_EXPORT(moe_padded_check_capacity, padded::check_capacity)
TILESIEVE_EXPORT(moe_padded_sfa_bytes, padded::sfa_bytes)

TILESIEVE_EXPORT(moe_parallel_first_expert, parallel::first_expert)
TILESIEVE_EXPORT(moe_parallel_row_bytes, parallel::row_bytes)
TILESIEVE_EXPORT(moe_parallel_check, Operator<parallel::check>::call)
TILESIEVE_EXPORT(moe_parallel_plan_workspace, Operator<parallel::plan_workspace>::call)
TILESIEVE_EXPORT(moe_parallel_plan, Operator<parallel::plan>::call)
TILESIEVE_EXPORT(moe_parallel_pack, Operator<parallel::pack>::call)

}  // namespace tilesieve::ffi
