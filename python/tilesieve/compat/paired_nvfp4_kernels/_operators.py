"""The operators. Each allocates with its own fake kernel, and the C++ library checks the arguments."""

from typing import Any

import torch
from torch import Tensor

from tilesieve.compat.paired_nvfp4_kernels import _results, _weights
from tilesieve.compat.paired_nvfp4_kernels._namespace import Kernel, operator
from tilesieve.compat.paired_nvfp4_kernels._results import Pair
from tilesieve.compat.paired_nvfp4_kernels._tactics import LOADED
from tilesieve.torch._library import library_for

_CONFIG, _CLUSTER_M, _CLUSTER_N = LOADED.default_tactic
_CLUSTER = f"int cluster_m={_CLUSTER_M}, int cluster_n={_CLUSTER_N}"
_ACTIVATION = 'str activation="silu", float beta=1.0, float linear_beta=-1.0'
_PRODUCT = (
    "Tensor a_comp, Tensor e_meta, Tensor sfa, Tensor b_act, Tensor sfb, Tensor alphas, "
    "Tensor expert_num_tokens"
)
_SCATTER = "Tensor? topk_weights, Tensor gscale, Tensor expert_num_tokens, int cap"


def _activation(name: str, beta: float, linear_beta: float) -> tuple[bool, float, float]:
    if name not in ("silu", "situ"):
        raise ValueError(f"activation is {name!r}, but must be 'silu' or 'situ'")
    return name == "situ", beta, linear_beta


def _with_workspace(function: Kernel, first: Tensor, *others: Any) -> None:
    function(first, *others, first.new_empty(function(first, *others, None), dtype=torch.uint8))


operator(
    "compress(Tensor w_packed, Tensor w_blockscale, int k) -> (Tensor a_comp, Tensor e_meta, Tensor sfa)",
    _weights.allocate,
)(_weights.compress)
operator("group_mm_configs() -> str[]")(lambda: list(LOADED.configs))
operator("group_mm_swiglu_configs() -> str[]")(lambda: list(LOADED.fused_configs))


@operator(
    "quant_act(Tensor x, Tensor gscale, Tensor expert_num_tokens, int features)"
    " -> (Tensor b_act, Tensor sfb)",
    _results.quant_act,
)
def _quant_act(x: Tensor, gscale: Tensor, counts: Tensor, _features: int) -> Pair:
    results = _results.quant_act(x)
    library_for(x).moe_padded_quantize(x, gscale, counts, *results)
    return results


@operator(
    "silu_mul_quant_act(Tensor x2, Tensor gscale, Tensor expert_num_tokens, int features, "
    f"bool interleaved=False, {_ACTIVATION}) -> (Tensor, Tensor)",
    _results.silu_mul_quant_act,
)
def _silu_mul_quant_act(
    x2: Tensor, gscale: Tensor, counts: Tensor, _features: int, interleaved: bool, *activation: Any
) -> Pair:
    results = _results.silu_mul_quant_act(x2)
    library_for(x2).moe_padded_activate(x2, gscale, counts, interleaved, _activation(*activation), *results)
    return results


@operator(
    f"scatter_quant_act(Tensor a1, Tensor flat_tok, Tensor dest_global, {_SCATTER}) -> (Tensor, Tensor)",
    _results.scatter_quant_act,
)
def _scatter_quant_act(a1: Tensor, *others: Any) -> Pair:
    results = _results.scatter_quant_act(a1, *others)
    library_for(a1).moe_padded_scatter_listed(a1, *others[:4], *results)
    return results


@operator(
    f"scatter_quant_act_planned(Tensor a1, Tensor src_tok, Tensor src_route, {_SCATTER}) -> (Tensor, Tensor)",
    _results.scatter_quant_act,
)
def _scatter_quant_act_planned(a1: Tensor, *others: Any) -> Pair:
    results = _results.scatter_quant_act(a1, *others)
    library_for(a1).moe_padded_scatter_planned(a1, *others[:5], *results)
    return results


@operator("quant_rows(Tensor x, Tensor gscale) -> (Tensor q, Tensor q_sf)", _results.quant_rows)
def _quant_rows(x: Tensor, gscale: Tensor) -> Pair:
    results = _results.quant_rows(x)
    library_for(x).moe_padded_quantize_rows(x, gscale, *results)
    return results


@operator(
    "scatter_fp4_planned(Tensor q, Tensor q_sf, Tensor src_tok, Tensor expert_num_tokens, int cap)"
    " -> (Tensor, Tensor)",
    _results.scatter_fp4_planned,
)
def _scatter_fp4_planned(q: Tensor, q_sf: Tensor, src_tok: Tensor, counts: Tensor, cap: int) -> Pair:
    results = _results.scatter_fp4_planned(q, q_sf, src_tok, counts, cap)
    library_for(q).moe_padded_scatter_codes(q, q_sf, src_tok, counts, *results)
    return results


@operator(
    "dispatch_plan(Tensor topk_ids, int first_expert, int num_local_experts, int cap)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _results.dispatch_plan,
)
def _dispatch_plan(topk_ids: Tensor, first_expert: int, experts: int, cap: int) -> tuple[Tensor, ...]:
    results = _results.dispatch_plan(topk_ids, first_expert, experts, cap)
    _with_workspace(library_for(topk_ids).moe_padded_plan, topk_ids, first_expert, cap, *results)
    return results


@operator(
    "moe_finalize(Tensor(a!) out, Tensor fused, Tensor route_dest, Tensor? topk_weights) -> ()",
    lambda *_: None,
)
def _moe_finalize(out: Tensor, *others: Any) -> None:
    library_for(out).moe_padded_combine(out, *others)


@operator(
    f"group_mm(Tensor(a!) out, {_PRODUCT}, int features, int k, int config_id={_CONFIG}, {_CLUSTER}) -> ()",
    lambda *_: None,
)
def _group_mm(out: Tensor, *arguments: Any) -> None:
    *operands, k, config_id, cluster_m, cluster_n = arguments
    LOADED.check(LOADED.configs, (config_id, cluster_m, cluster_n), k)
    _with_workspace(library_for(out).moe_padded_multiply, *operands, k, out)


@operator(
    f"group_mm_swiglu_quant({_PRODUCT}, Tensor gscale, int features, int k, int config_id=0, {_CLUSTER}, "
    f"{_ACTIVATION}) -> (Tensor, Tensor)",
    _results.group_mm_swiglu_quant,
)
def _group_mm_swiglu_quant(*arguments: Any) -> Pair:
    *operands, k, config_id, cluster_m, cluster_n, name, beta, linear_beta = arguments
    LOADED.check(LOADED.fused_configs, (config_id, cluster_m, cluster_n), k)
    results = _results.group_mm_swiglu_quant(*operands)
    multiply = library_for(results[0]).moe_padded_multiply_gated
    _with_workspace(multiply, *operands, k, _activation(name, beta, linear_beta), *results)
    return results
