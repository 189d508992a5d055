// The operators of docs/paired-nvfp4.md, with their arguments' names. The caller allocates the results, and
// fills sfb beforehand: only live rows are written.
#pragma once

#include "moe/padded/call.h"

namespace tilesieve::moe::padded {

void quantize(const Call& call, const Tensor& x, const Tensor& gscale, const Tensor& counts,
              const Tensor& b_act, const Tensor& sfb);
void activate(const Call& call, const Tensor& x2, const Tensor& gscale, const Tensor& counts,
              bool interleaved, const GatedActivation& activation, const Tensor& b_act, const Tensor& sfb);
void quantize_rows(const Call& call, const Tensor& x, const Tensor& gscale, const Tensor& q,
                   const Tensor& q_sf);

void scatter_listed(const Call& call, const Tensor& a1, const Tensor& flat_tok, const Tensor& dest_global,
                    const MaybeTensor& topk_weights, const Tensor& gscale, const Tensor& b_act,
                    const Tensor& sfb);
void scatter_planned(const Call& call, const Tensor& a1, const Tensor& src_tok, const Tensor& src_route,
                     const MaybeTensor& topk_weights, const Tensor& gscale, const Tensor& counts,
                     const Tensor& b_act, const Tensor& sfb);
void scatter_codes(const Call& call, const Tensor& q, const Tensor& q_sf, const Tensor& src_tok,
                   const Tensor& counts, const Tensor& b_act, const Tensor& sfb);

void combine(const Call& call, const Tensor& out, const Tensor& fused, const Tensor& route_dest,
             const MaybeTensor& topk_weights);

// sfa is the packed scales and then a tail, whose length tells apart the two orders of weights, and the sizes
// that are padded alike.
std::int64_t sfa_bytes(std::int64_t experts, std::int64_t features, std::int64_t k, bool native);

// These three return the bytes of workspace that they need, and without a workspace do nothing else.

std::size_t plan(const Call& call, const Tensor& topk_ids, std::int64_t first_expert, std::int64_t cap,
                 const Tensor& counts, const Tensor& route_dest, const Tensor& src_tok,
                 const Tensor& src_route, const MaybeTensor& workspace);
std::size_t multiply(const Call& call, const Tensor& a_comp, const Tensor& e_meta, const Tensor& sfa,
                     const Tensor& b_act, const Tensor& sfb, const Tensor& alphas, const Tensor& counts,
                     std::int64_t features, std::int64_t k, const Tensor& out, const MaybeTensor& workspace);
std::size_t multiply_gated(const Call& call, const Tensor& a_comp, const Tensor& e_meta, const Tensor& sfa,
                           const Tensor& b_act, const Tensor& sfb, const Tensor& alphas, const Tensor& counts,
                           const Tensor& gscale, std::int64_t features, std::int64_t k,
                           const GatedActivation& activation, const Tensor& out_codes,
                           const Tensor& out_scales, const MaybeTensor& workspace);

}  // namespace tilesieve::moe::padded
