"""Decoding as a PyTorch operator. The C++ library checks the arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypedDict, overload

import torch
from torch import Tensor

from tilesieve._common.mask import operands_of
from tilesieve._common.mask_arguments import Window, window_sides
from tilesieve.torch._library import library_for
from tilesieve.torch._masks import Mask
from tilesieve.torch._operands import autocast, autocast_dtype, require_tensor, wide_dtype
from tilesieve.torch._operator import Derivative, Operator, Pass
from tilesieve.torch._workspace import WORKSPACES, Workspace

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Options(TypedDict, total=False):
    lengths: Tensor | None
    page_table: Tensor | None
    causal: bool
    window: Window | None
    scale: float | None
    sink: Tensor | None
    softcap: float | None
    workspace: Workspace | None


@overload
def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = ...,
    *,
    return_lse: Literal[False] = ...,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = ...,
    *,
    return_lse: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...
@overload
def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask | None = ..., *, return_lse: bool, **options: Unpack[_Options]
) -> Tensor | tuple[Tensor, Tensor]: ...
def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    *,
    lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    sink: Tensor | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    workspace: Workspace | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Return `attention` of a few queries over the used part of a cache. It has no gradient.

    A sequence's last query is level with its last used key. Whatever lies beyond that key has no effect.

    Args:
        q: [batch, queries, heads, size].
        k: [batch, capacity, kv heads, size], or with a page table [pages, page size, kv heads, size].
        v: The same, with the value size. If it is `k[..., :value size]`, the cache is read once.
        mask: From `tilesieve.masks`, built for the capacity. `lengths`, `causal` and `window` narrow it.
        lengths: int32 [batch], on q's device: the keys in use. By default, all of the capacity.
        page_table: int32 [batch, max pages], on q's device: key j of sequence b lies in page
            `page_table[b, j // page size]`. The capacity is then max pages x page size.
        causal: A query sees no key ahead of it.
        window: A query sees the keys less than so many positions away. A pair (left, right) limits those
            behind and those ahead separately, with None for no limit.
        scale: As in `attention`, like `sink`, `softcap` and `return_lse`.
        workspace: A `tilesieve.nn.Workspace` to take scratch memory from, instead of PyTorch's allocator.
    """
    if mask is not None and not isinstance(mask, Mask):
        raise TypeError(f"mask is a {type(mask).__name__}, but must be None or come from tilesieve.masks")
    mask_tensors, mask_lengths = operands_of(mask)
    for name, x in ("q", q), ("k", k), ("v", v):
        require_tensor(name, x)
    for name, optional in ("sink", sink), ("lengths", lengths), ("page_table", page_table):
        if optional is not None:
            require_tensor(name, optional)
    if workspace is not None and not isinstance(workspace, Workspace):
        raise TypeError(f"workspace is a {type(workspace).__name__}, but must be a tilesieve.nn.Workspace")

    if (dtype := autocast_dtype(q)) is not None:
        q, k, v = (autocast(x, dtype) for x in (q, k, v))
    if sink is not None and sink.is_floating_point():
        sink = sink.to(wide_dtype(q))

    tensors = q, k, v, sink, lengths, page_table, *mask_tensors
    call = _DECODE.shortcut(*tensors) or _DECODE.dispatch
    # Compiled code may run in a CUDA graph's memory pool, where only its results may outlive it.
    lender = None if workspace is None or torch.compiler.is_compiling() else id(workspace)
    options = causal, *window_sides(window), scale, softcap
    results: tuple[Tensor, Tensor] = call(*tensors, *mask_lengths, *options, lender)
    return results if return_lse else results[0]


def _empty_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _ = q.shape
    out = q.new_empty(batch, queries, heads, v.shape[3])
    return out, q.new_empty(batch, heads, queries, dtype=wide_dtype(q))


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs, workspace = arguments[:-1], WORKSPACES.get(arguments[-1])
    q, _, v = inputs[:3]
    native = library_for(q)
    nbytes = native.decode_attention_workspace(*inputs)
    results = _empty_results(q, v)
    if workspace is None:
        native.decode_attention(*inputs, *results, q.new_empty(nbytes, dtype=torch.uint8))
    else:
        with workspace._lend(nbytes, q) as scratch:
            native.decode_attention(*inputs, *results, scratch)
    return results


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    for name, x in ("q", q), ("k", k), ("v", v):
        if x.ndim != 4:
            raise ValueError(f"{name} has shape {list(x.shape)}, but must be [batch, tokens, heads, size]")
    return _empty_results(q, v)


def _refuse_gradient(*_: object) -> NoReturn:
    raise NotImplementedError(
        "tilesieve.decode_attention is for inference and has no gradient; "
        "use tilesieve.attention, or run it under torch.no_grad()"
    )


def _save(ctx: Any, inputs: tuple[Any, ...], _results: tuple[Tensor, Tensor]) -> None:
    ctx.shapes = [None if x is None else x.shape for x in inputs[:4]]


def _differentiate(ctx: Any, d_out: Tensor, _d_lse: Tensor) -> tuple[Tensor | None, ...]:
    never = _BACKWARD.dispatch(d_out.detach())
    return tuple(
        never.expand(ctx.shapes[i]) if needed else None for i, needed in enumerate(ctx.needs_input_grad)
    )


# The library's functions take these in the same order.
_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? sink, Tensor? lengths, Tensor? page_table, "
    "Tensor? mask, Tensor? mask_blocks, SymInt mask_queries, SymInt mask_keys, "
    "bool causal, SymInt? left, SymInt? right, float? scale, float? softcap"
)
_DECODE = Operator(
    "decode_attention",
    Pass(f"({_INPUTS}, int? workspace) -> (Tensor, Tensor)", _forward, _fake_forward),
    Derivative(_save, _differentiate, jvp=_refuse_gradient),
)
# torch.compile traces the backward pass in advance, so the refusal must wait inside an operator.
_BACKWARD = Operator(
    "decode_attention_backward",
    Pass("(Tensor d_out) -> Tensor", _refuse_gradient, lambda d_out: d_out.new_empty(())),
)
