"""The calls that a model makes, for a rehearsal. Their tensors are never filled, so they take no memory."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

import tilesieve
from tilesieve._checkpoints.format import BLOCK
from tilesieve._kernels import KernelSpec, rehearse
from tilesieve._native import library
from tilesieve._precompile.model import Experts, Model
from tilesieve._problems.heads import Heads
from tilesieve.nn import SparseExperts

# Plans change with the size of a call, so each is made at sizes on both sides of every threshold.
_LENGTHS = (128, 8192)
_LARGE_CALL_ELEMENTS = 2**27  # of q
_MANY_ROUTES = 32768
_MANY_ROUTES_EACH = 256


def _differentiate(out: Tensor, leaves: list[Tensor]) -> None:
    torch.autograd.grad(out, leaves, torch.empty_like(out))


def _attend(model: Model, heads: Heads, queries: int, keys: int) -> None:
    """A sliding window, padding and packing all come as an interval mask, whose contents pick no kernel."""
    shapes = heads.shapes(queries)[:1] + heads.shapes(keys)[1:3]
    q, k, v = (torch.empty(shape, dtype=heads.dtype, requires_grad=True) for shape in shapes)
    sink = torch.empty(
        heads.heads, requires_grad=True
    )  # no setting tells of it, and it only adds a small kernel
    intervals = tilesieve.masks.intervals(torch.empty(1, 1, keys, 2, dtype=torch.int64), query_length=queries)
    for mask in (intervals, None):
        out = tilesieve.attention(q, k, v, mask, causal=mask is None, sink=sink, softcap=model.softcap)
        if queries == keys:
            _differentiate(out, [q, k, v, sink])


def _call_attention(model: Model) -> None:
    for heads, length in product(model.heads, _LENGTHS):
        large_batch = max(_LARGE_CALL_ELEMENTS // (length * heads.heads * heads.head_size), 1)
        _attend(model, heads, length, length)
        _attend(model, replace(heads, batch=large_batch), length, length)
        _attend(model, heads, 1, length)


def _call_norms(model: Model) -> None:
    dtype = model.heads[0].dtype
    for width in model.norm_widths:
        x, weight = (torch.empty(shape, dtype=dtype, requires_grad=True) for shape in ((1, width), (width,)))
        _differentiate(tilesieve.rms_norm(x, weight), [x, weight])
        _differentiate(tilesieve.rms_norm(x, weight.detach()), [x])


def call_experts(
    experts: Experts, token_counts: Iterable[int], *, quantized: bool, native_order: bool
) -> None:
    layer = SparseExperts(
        experts.total, experts.hidden, experts.inner, quantize_activations=quantized, device="meta"
    )
    layer._mark_order(native_order)
    for name, buffer in list(layer.named_buffers()):  # `to_empty` would clear them
        layer._buffers[name] = torch.empty_like(buffer, device="cpu")
    for tokens in token_counts:
        x = torch.empty(tokens, experts.hidden, dtype=torch.bfloat16)
        routes = tokens, experts.top_k
        layer(x, torch.empty(routes, dtype=torch.int64), torch.empty(routes))


def _load_and_call_experts(experts: Experts) -> None:
    most = max(_MANY_ROUTES, _MANY_ROUTES_EACH * experts.total) // experts.top_k
    token_counts = [*(2**power for power in range(most.bit_length())), most]
    has_native_order = library().moe_has_native_fp4(0)
    SparseExperts(1, BLOCK, BLOCK, device="cpu")._reorder(has_native_order)  # packing knows no sizes
    for quantized, native_order in ((False, False), (True, False), (True, has_native_order)):
        call_experts(experts, token_counts, quantized=quantized, native_order=native_order)


def model_kernels(model: Model, architecture: str) -> list[KernelSpec]:
    """For training, prefill and generation, at any batch size and length."""

    def work() -> None:
        _call_attention(model)
        _call_norms(model)
        if model.experts:
            _load_and_call_experts(model.experts)

    return rehearse(architecture, work)
