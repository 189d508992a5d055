"""Allocates each operator's results, from its arguments. These are also the fake kernels."""

import torch
from torch import Tensor

from tilesieve._native import library

Pair = tuple[Tensor, Tensor]

_SCALE_OF_ONE = 0x38


def sizes(name: str, tensor: Tensor, axes: str) -> torch.Size:
    if tensor.ndim != axes.count(",") + 1:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be [{axes}]")
    return tensor.shape


def _padded(like: Tensor, experts: int, cap: int, columns: int) -> Pair:
    atoms = experts * ((cap + 127) // 128) * ((columns + 127) // 128)
    b_act = like.new_empty((experts, cap, columns // 2), dtype=torch.uint8)
    return b_act, b_act.new_full((512 * atoms,), _SCALE_OF_ONE)


def _scattered(like: Tensor, counts: Tensor, cap: int, columns: int) -> Pair:
    experts = int(counts.numel())
    library().moe_padded_check_capacity(experts, cap)
    return _padded(like, experts, cap, columns)


def quant_act(x: Tensor, *_: object) -> Pair:
    return _padded(x, *sizes("x", x, "E, cap, K"))


def silu_mul_quant_act(x2: Tensor, *_: object) -> Pair:
    experts, cap, columns = sizes("x2", x2, "E, cap, 2 N")
    return _padded(x2, experts, cap, columns // 2)


def scatter_quant_act(
    a1: Tensor, _tokens: Tensor, _routes: Tensor, _weights: object, _gscale: Tensor, counts: Tensor, cap: int
) -> Pair:
    return _scattered(a1, counts, cap, sizes("a1", a1, "T, K")[1])


def scatter_fp4_planned(q: Tensor, _q_sf: Tensor, _src_tok: Tensor, counts: Tensor, cap: int) -> Pair:
    return _scattered(q, counts, cap, 2 * sizes("q", q, "T, K / 2")[1])


def quant_rows(x: Tensor, *_: object) -> Pair:
    tokens, columns = sizes("x", x, "T, K")
    q = x.new_empty((tokens, columns // 2), dtype=torch.uint8)
    return q, q.new_empty((tokens, columns // 32))


def dispatch_plan(topk_ids: Tensor, _first_expert: int, experts: int, cap: int) -> tuple[Tensor, ...]:
    library().moe_padded_check_capacity(experts, cap)
    shapes = (experts,), topk_ids.shape, (experts * cap,), (experts * cap,)
    return tuple(topk_ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


def group_mm_swiglu_quant(
    a_comp: Tensor,
    _e_meta: Tensor,
    _sfa: Tensor,
    b_act: Tensor,
    _sfb: Tensor,
    _alphas: Tensor,
    _counts: Tensor,
    _gscale: Tensor,
    features: int,
    *_: object,
) -> Pair:
    experts, cap, _columns = sizes("b_act", b_act, "E, cap, K / 2")
    # Wrong features must live to be refused by name.
    rows = min(max(features, 0), sizes("a_comp", a_comp, "E, M, K / 4")[1])
    return _padded(b_act, experts, cap, rows // 2)
