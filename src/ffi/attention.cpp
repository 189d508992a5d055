// Exports for masked attention. Each takes the same inputs, then its own arguments.
#include "tilesieve/attention.h"

#include "ffi/attention.h"
#include "ffi/explanation.h"

namespace tilesieve::ffi {
namespace {

// Gathers the leading arguments into the AttentionInputs that Function takes.
template <auto Function>
struct WithInputs;

template <class Result, class... Rest, Result (*Function)(const AttentionInputs&, Rest...)>
struct WithInputs<Function> {
  static Result call(TensorView q, TensorView k, TensorView v, const OptionalTensor& sink,
                     const OptionalTensor& mask, const OptionalTensor& blocks,
                     const OptionalTensor& q_descale, const OptionalTensor& k_descale,
                     const OptionalTensor& v_descale, std::int64_t mask_queries, std::int64_t mask_keys,
                     bool causal, const Optional<double>& scale, const Optional<double>& softcap,
                     const Optional<std::int64_t>& block_maxima, Rest... rest) {
    AttentionInputs inputs = {.q = view(q),
                              .k = view(k),
                              .v = view(v),
                              .causal = causal,
                              .scale = value_of(scale),
                              .softcap = value_of(softcap),
                              .sink = view(sink),
                              .descale = {view(q_descale), view(k_descale), view(v_descale)},
                              .block_maxima = value_of(block_maxima)};
    if (const auto storage = view(mask)) inputs.mask = Mask{*storage, mask_queries, mask_keys, view(blocks)};
    return Function(inputs, rest...);
  }
};

void forward(const AttentionInputs& inputs, TensorView out, TensorView lse,
             const OptionalTensor& block_maxima, TensorView workspace) {
  attention_forward(inputs, {view(out), view(lse), view(block_maxima)}, workspace_beside(inputs.q, workspace),
                    current_stream(inputs.q.device));
}

std::size_t backward_workspace(const AttentionInputs& inputs, TensorView out, TensorView lse,
                               TensorView d_out, const OptionalTensor& d_lse, TensorView d_q, TensorView d_k,
                               TensorView d_v, const OptionalTensor& d_sink, bool deterministic) {
  return attention_backward_workspace(
      inputs, {view(out), view(lse)},
      {view(d_out), view(d_lse), view(d_q), view(d_k), view(d_v), view(d_sink), deterministic});
}

void backward(const AttentionInputs& inputs, TensorView out, TensorView lse, TensorView d_out,
              const OptionalTensor& d_lse, TensorView d_q, TensorView d_k, TensorView d_v,
              const OptionalTensor& d_sink, bool deterministic, TensorView workspace) {
  attention_backward(inputs, {view(out), view(lse)},
                     {view(d_out), view(d_lse), view(d_q), view(d_k), view(d_v), view(d_sink), deterministic},
                     workspace_beside(inputs.q, workspace), current_stream(inputs.q.device));
}

// For a stage of attention over a group: takes the two hints before Function's own arguments.
template <auto Function>
struct Staged;

template <class Result, class... Rest, Result (*Function)(const AttentionInputs&, Rest...)>
struct Staged<Function> {
  static Result hinted(const AttentionInputs& given, int spare_multiprocessors, int most_queries_per_key,
                       Rest... rest) {
    AttentionInputs inputs = given;
    inputs.spare_multiprocessors = spare_multiprocessors;
    inputs.most_queries_per_key = most_queries_per_key;
    return Function(inputs, rest...);
  }

  static constexpr auto kCall = WithInputs<hinted>::call;
};

}  // namespace

TILESIEVE_EXPORT(attention_forward_workspace, WithInputs<attention_forward_workspace>::call)
TILESIEVE_EXPORT(attention_forward, WithInputs<forward>::call)
TILESIEVE_EXPORT(attention_backward_workspace, WithInputs<backward_workspace>::call)
TILESIEVE_EXPORT(attention_backward, WithInputs<backward>::call)
TILESIEVE_EXPORT(attention_explain, WithInputs<explain<AttentionInputs>>::call)
TILESIEVE_EXPORT(stage_forward_workspace, Staged<attention_forward_workspace>::kCall)
TILESIEVE_EXPORT(stage_forward, Staged<forward>::kCall)
TILESIEVE_EXPORT(stage_backward_workspace, Staged<backward_workspace>::kCall)
TILESIEVE_EXPORT(stage_backward, Staged<backward>::kCall)

}  // namespace tilesieve::ffi
