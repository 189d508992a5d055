"""Masked and neighborhood attention, and PyTorch's attention on the same data."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import tilesieve
from tilesieve._problems.grid import GridProblem
from tilesieve._problems.heads import Heads
from tilesieve._problems.sequence import SequenceProblem
from tilesieve._profile.backend import Backend, Passes, Subject, held_to_warp_level, our_backends
from tilesieve._profile.plans import attention_plan
from tilesieve.bench._attention.cases import Inputs
from tilesieve.bench._attention.contenders import PEERS, Peer, held_to
from tilesieve.bench._attention.patterns import Pattern
from tilesieve.bench._optional import absent_peers

_MOST_TOKENS_WRITTEN_OUT = 16384  # beyond which a dense mask takes gigabytes
_KERNELS = {
    "cudnn": (SDPBackend.CUDNN_ATTENTION, "cuDNN's attention"),
    "flash": (SDPBackend.FLASH_ATTENTION, "PyTorch's FlashAttention"),
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, "PyTorch's memory-efficient attention, from xFormers"),
}


def _draw(heads: Heads, tokens: int, device: str, seed: int = 0) -> Inputs:
    """FP8 values come in bfloat16, which holds each of them exactly."""
    generator = torch.Generator(device).manual_seed(seed)
    dtype = torch.bfloat16 if heads.is_fp8 else heads.dtype
    drawn = (torch.randn(s, dtype=dtype, device=device, generator=generator) for s in heads.shapes(tokens))
    return Inputs(*(x.to(heads.dtype).to(dtype) for x in drawn))


def _our_passes(
    attend: Callable[..., Tensor], operands: Sequence[Tensor], d_out: Tensor, warp_level: bool
) -> Passes:
    leaves = [x.detach().requires_grad_(torch.is_grad_enabled()) for x in operands]

    def forward() -> Tensor:
        with held_to_warp_level(warp_level):
            return attend(*leaves)

    def backward() -> None:
        with held_to_warp_level(warp_level):
            torch.autograd.grad(out, leaves, d_out, retain_graph=True)

    out = forward()
    return Passes(out, forward, backward)


def _peer_passes(peer: Peer, pattern: Pattern, draw: Callable[[], Inputs]) -> Passes:
    q, k, v, d_out = draw()
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    contender = peer(pattern, Inputs(q, k, v, d_out))
    for leaf in contender.inputs[:3]:
        leaf.requires_grad_(torch.is_grad_enabled())
    out = contender.forward()
    return Passes(
        out, contender.forward, partial(contender.backward, out) if contender.has_backward else None
    )


def _peers(
    heads: Heads, pattern: Pattern, draw: Callable[[], Inputs], device: str, *, plain: bool, lacks: list[str]
) -> list[Backend]:
    """`plain` says that the pattern is full or causal, and `lacks` names what no peer computes."""
    needs_gpu = "it needs a GPU" if device == "cpu" else None
    needs_16_bits = "it needs a 16-bit dtype" if heads.dtype == torch.float32 else None
    obstacles = {
        "cudnn": needs_gpu or needs_16_bits,
        "flash": None if needs_gpu else needs_16_bits,
        "efficient": needs_gpu,
        "fa3": needs_gpu or needs_16_bits or absent_peers().get("fa3"),
        "varlen": needs_gpu or needs_16_bits or (None if pattern.offsets else "it takes only documents"),
    }

    def backend(name: str, summary: str, peer: Peer, *, masked: bool, is_default: bool) -> Backend:
        departures = ["no mask"] * (not masked) + lacks + ["in bfloat16"] * heads.is_fp8
        set_up = partial(_peer_passes, peer, pattern if masked else replace(pattern, causal=False), draw)
        return Backend(name, summary, set_up, obstacles.get(name), ", ".join(departures) or None, is_default)

    written_out = not plain and pattern.tokens <= _MOST_TOKENS_WRITTEN_OUT
    return [
        *(
            backend(name, summary, held_to(kernel), masked=plain, is_default=name != "efficient")
            for name, (kernel, summary) in _KERNELS.items()
        ),
        backend("varlen", "PyTorch's varlen_attn", PEERS["varlen"], masked=True, is_default=True),
        backend(
            "sdpa",
            "PyTorch's attention, with a dense mask",
            PEERS["sdpa"],
            masked=True,
            is_default=written_out,
        ),
        backend(
            "fa3",
            "FlashAttention-3, forward only",
            PEERS["fa3"],
            masked=plain or bool(pattern.offsets),
            is_default=True,
        ),
        backend("flex", "compiled FlexAttention", PEERS["flex"], masked=True, is_default=False),
    ]


def masked(flags: Namespace, device: str) -> Subject:
    problem = SequenceProblem.of(flags)
    heads = problem.heads
    draw = partial(_draw, heads, problem.tokens, device)
    mask, causal = problem.mask(device)

    def attend(q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None = None) -> Tensor:
        return tilesieve.attention(q, k, v, mask, causal=causal, sink=sink, softcap=problem.softcap)

    def set_up(*, warp_level: bool) -> Passes:
        *qkv, d_out = draw()
        sinks = [torch.zeros(heads.heads, device=device)] if problem.sink else []
        return _our_passes(attend, [*(x.to(heads.dtype) for x in qkv), *sinks], d_out, warp_level)

    lacks = ["no softcap"] * (problem.softcap is not None) + ["no sinks"] * problem.sink
    ours = our_backends(device, set_up, partial(attention_plan, problem, flags, device))
    peers = _peers(heads, problem.pattern(device), draw, device, plain=mask is None, lacks=lacks)
    return Subject(str(problem), ours + peers)


def neighborhood(flags: Namespace, device: str) -> Subject:
    problem = GridProblem.of(flags)
    heads, windows = problem.heads, problem.windows()
    draw = partial(_draw, heads, problem.tokens, device)

    def attend(
        q: Tensor, k: Tensor, v: Tensor, extra_k: Tensor | None = None, extra_v: Tensor | None = None
    ) -> Tensor:
        out: Tensor = tilesieve.neighborhood_attention(q, k, v, extra_k=extra_k, extra_v=extra_v, **windows)
        return out

    def set_up(*, warp_level: bool) -> Passes:
        *operands, d_out = (x.unflatten(1, problem.grid) for x in draw())
        if problem.extra_keys:
            operands += _draw(heads, problem.extra_keys, device, seed=1)[1:3]
        return _our_passes(attend, [x.to(heads.dtype) for x in operands], d_out, warp_level)

    plain = all(axis.window == axis.length and not axis.causal for axis in problem.axes)
    lacks = ["no extra keys"] * (problem.extra_keys > 0)
    ours = our_backends(device, set_up, partial(attention_plan, problem, flags, device))
    return Subject(
        str(problem), ours + _peers(heads, problem.pattern(), draw, device, plain=plain, lacks=lacks)
    )
