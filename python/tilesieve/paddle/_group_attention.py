"""Masked attention over a process group."""

from typing import Any

import paddle
from paddle import Tensor

from tilesieve._common.dialect import type_name
from tilesieve._parallel.agreement import Call, LocalRows, agree_on_plan
from tilesieve._parallel.passes import Options, Passes
from tilesieve.paddle._autograd import Operator, Values
from tilesieve.paddle._dialect import PADDLE
from tilesieve.paddle._framework import PaddleFramework
from tilesieve.paddle._masks import Mask
from tilesieve.paddle._operands import ascending, attention_operands
from tilesieve.paddle._peers import PaddlePeers
from tilesieve.paddle.distributed import BalancedMask


def attend_over(
    group: Any,
    operands: Values,
    mask: object,
    *,
    causal: bool,
    scale: float | None,
    softcap: float | None,
    **unserved: object,
) -> tuple[Tensor, Tensor]:
    """From q, k, v and the sink to out and lse."""
    device = next((x.device for x in operands if isinstance(x, Tensor)), PADDLE.device())
    framework, peers = PaddleFramework(device), PaddlePeers(group, device)

    def check() -> Call:
        q, k, v, sink = tensors = tuple(map(ascending, attention_operands(*operands)))
        refused = [name for name, value in unserved.items() if value is not None]
        if refused or q.dtype == PADDLE.float8:
            raise NotImplementedError(f"attention over a group does not take {', '.join(refused) or 'FP8'}")
        learns = paddle.is_grad_enabled() and any(x is not None and not x.stop_gradient for x in tensors)
        options = Options(scale, softcap, _begins(v, k))
        return Call(
            q, k, v, sink, _neutral(mask, device), causal, options, {"whether gradients are wanted": learns}
        )

    call, plan = agree_on_plan(framework, peers, check)
    out, lse, *_ = _ATTENTION(*call[:4], Passes(framework, peers, plan, call.options))
    return out, lse


def _neutral(mask: object, device: Any) -> Any:
    neutral: Any = mask._balanced if isinstance(mask, BalancedMask) else mask
    base = neutral.mask if isinstance(mask, BalancedMask | LocalRows) else mask
    if not isinstance(base, Mask | None):
        raise TypeError(f"mask is a {type_name(mask)}, but must be None or come from tilesieve.paddle")
    if base is not None and base.device != device:
        raise ValueError(f"mask is on {base.device}, but must be on q's device, {device}")
    return neutral


def _begins(v: Tensor, k: Tensor) -> bool:
    """Whether `v` is the first channels of `k`."""
    alike = v.ndim == k.ndim == 4 and v.shape[:3] == k.shape[:3] and v.shape[3] <= k.shape[3]
    return alike and v.size > 0 and (v.data_ptr(), v.strides) == (k.data_ptr(), k.strides)


def _forward(q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None, passes: Passes) -> Values:
    return tuple(passes.forward(q, k, v, sink, PADDLE.wide_dtype(q)))


def _backward(wanted: list[bool], d_out: Tensor | None, d_lse: Tensor | None, *saved: Any) -> Values:
    inputs, passes, results = saved[:4], saved[4], saved[5:]
    d_out = paddle.zeros_like(results[0]) if d_out is None else d_out
    return tuple(passes.backward(inputs, results, d_out, d_lse, d_sink=wanted[3]))


_ATTENTION = Operator("attention", _forward, _backward, lambda inputs, results: (*inputs, *results), 2)
