// Exports for decoding. Each takes the same inputs, then its own arguments.
#include "tilesieve/decode.h"

#include "ffi/attention.h"

namespace tilesieve::ffi {
namespace {

// Gathers the leading arguments into the DecodeInputs that Function takes.
template <auto Function>
struct WithInputs;

template <class Result, class... Rest, Result (*Function)(const DecodeInputs&, Rest...)>
struct WithInputs<Function> {
  static Result call(TensorView q, TensorView k, TensorView v, const OptionalTensor& sink,
                     const OptionalTensor& lengths, const OptionalTensor& page_table,
                     const OptionalTensor& mask, const OptionalTensor& blocks, std::int64_t mask_queries,
                     std::int64_t mask_keys, bool causal, const Optional<std::int64_t>& left,
                     const Optional<std::int64_t>& right, const Optional<double>& scale,
                     const Optional<double>& softcap, Rest... rest) {
    DecodeInputs inputs = {.q = view(q),
                           .k = view(k),
                           .v = view(v),
                           .lengths = view(lengths),
                           .page_table = view(page_table),
                           .causal = causal,
                           .window = {value_of(left), value_of(right)},
                           .scale = value_of(scale),
                           .softcap = value_of(softcap),
                           .sink = view(sink)};
    if (const auto storage = view(mask)) inputs.mask = Mask{*storage, mask_queries, mask_keys, view(blocks)};
    return Function(inputs, rest...);
  }
};

void decode(const DecodeInputs& inputs, TensorView out, TensorView lse, TensorView workspace) {
  decode_attention(inputs, {view(out), view(lse)}, workspace_beside(inputs.q, workspace),
                   current_stream(inputs.q.device));
}

}  // namespace

TILESIEVE_EXPORT(decode_attention_workspace, WithInputs<decode_attention_workspace>::call)
TILESIEVE_EXPORT(decode_attention, WithInputs<decode>::call)

}  // namespace tilesieve::ffi
