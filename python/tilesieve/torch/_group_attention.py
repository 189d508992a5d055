"""Masked attention over a process group."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from tilesieve._parallel.agreement import Call, LocalRows, agree_on_plan
from tilesieve._parallel.passes import Options, Passes
from tilesieve.torch._balanced import BalancedMask
from tilesieve.torch._framework import TorchFramework
from tilesieve.torch._masks import Mask
from tilesieve.torch._operands import attention_operands, wide_dtype
from tilesieve.torch._peers import TorchPeers


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, passes: Passes, q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        results = passes.forward(q, k, v, sink, wide_dtype(q))
        ctx.passes = passes
        ctx.save_for_backward(q, k, v, sink, *results)
        return results[0], results[1]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        return None, *ctx.passes.backward(saved[:4], saved[4:], d_out, d_lse, d_sink=ctx.needs_input_grad[4])


def _begins(v: Tensor, k: Tensor) -> bool:
    """Whether `v` is the first channels of `k`."""
    return v.ndim == k.ndim == 4 and v.is_set_to(k[..., : v.shape[-1]])


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_over(
    group: ProcessGroup,
    operands: tuple[Tensor, Tensor, Tensor, Tensor | None],
    mask: Mask | BalancedMask | LocalRows | None,
    *,
    causal: bool,
    scale: float | None,
    softcap: float | None,
    **unserved: object,
) -> tuple[Tensor, Tensor]:
    """From q, k, v and the sink to out and lse."""
    device = next((x.device for x in operands if isinstance(x, Tensor)), torch.device("cpu"))

    def check() -> Call:
        q, k, v, sink = attention_operands(*operands)
        for name, value in {**unserved, "FP8": q.itemsize == 1 or None}.items():
            if value is not None:
                raise NotImplementedError(f"attention over a group does not take {name}")
        if not isinstance(mask, Mask | BalancedMask | LocalRows | None):
            raise TypeError(f"mask is a {type(mask).__name__}, but must be None or come from Tilesieve")
        wanted = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, sink))
        neutral = mask._balanced if isinstance(mask, BalancedMask) else mask
        options = Options(scale, softcap, _begins(v, k))
        call = Call(q, k, v, sink, neutral, causal, options, {"whether gradients are wanted": wanted})
        if (base := call.base_mask()) is not None and base.device != device:
            raise ValueError(f"mask is on {base.device}, but must be on q's device, {device}")
        return call

    framework, peers = TorchFramework(device), TorchPeers(group, device)
    call, plan = agree_on_plan(framework, peers, check)
    passes = Passes(framework, peers, plan, call.options)
    results: tuple[Tensor, Tensor] = _Attention.apply(passes, *call[:4])  # type: ignore[no-untyped-call]
    return results
