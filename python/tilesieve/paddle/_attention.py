"""Masked attention and decoding. The C++ library checks the arguments."""

from __future__ import annotations

from typing import Any, NoReturn

from paddle import Tensor

from tilesieve._common.mask_arguments import Window, window_sides
from tilesieve.paddle._autograd import Operator, Values
from tilesieve.paddle._dialect import PADDLE
from tilesieve.paddle._entry import entry_point
from tilesieve.paddle._group_attention import attend_over
from tilesieve.paddle._masks import Mask, mask_operands
from tilesieve.paddle._operands import Descale, attention_operands, require_tensors
from tilesieve.paddle._passes import attention_operator, run_forward
from tilesieve.paddle.distributed import BalancedMask


@entry_point
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | BalancedMask | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    sink: Tensor | None = None,
    softcap: float | None = None,
    descale: Descale | None = None,
    return_lse: bool = False,
    block_maxima: int | None = None,
    group: Any = None,
) -> Any:
    """Return softmax(scale * q k^T) v over the visible pairs, as `tilesieve.attention` does.

    The tensors are [batch, tokens, heads, size], and the mask comes from `tilesieve.paddle.masks`.
    `group` is one of `paddle.distributed`.
    """
    if group is not None:
        options: dict[str, Any] = {"scale": scale, "softcap": softcap, "descale": descale}
        pair = attend_over(group, (q, k, v, sink), mask, causal=causal, block_maxima=block_maxima, **options)
        return pair if return_lse else pair[0]
    mask_tensors, mask_lengths = mask_operands(mask)
    tensors = *attention_operands(q, k, v, sink), *mask_tensors, *PADDLE.descale_tensors(descale, q)
    out, lse, *maxima = _ATTENTION(*tensors, *mask_lengths, causal, scale, softcap, block_maxima)
    results = (out, lse) if return_lse else (out,)
    if block_maxima:
        return *results, *maxima
    return results if return_lse else out


@entry_point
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
) -> Any:
    """Attend from a few queries to the used part of a cache, as `tilesieve.decode_attention` does."""
    mask_tensors, mask_lengths = mask_operands(mask)
    require_tensors({}, lengths=lengths, page_table=page_table)
    tensors = *attention_operands(q, k, v, sink), lengths, page_table, *mask_tensors
    results = _DECODE(*tensors, *mask_lengths, causal, *window_sides(window), scale, softcap)
    return results if return_lse else results[0]


def _forward(*inputs: Any) -> Values:
    k, block = inputs[1], inputs[-1]

    def maxima(lse: Tensor) -> Values:
        return (lse.new_empty([*lse.shape, (k.shape[1] + block - 1) // block]) if block else None,)

    return run_forward("attention_forward", inputs, maxima)


def _refuse_gradient(*_: object) -> NoReturn:
    raise NotImplementedError(
        "tilesieve.decode_attention is for inference and has no gradient; "
        "use tilesieve.paddle.attention, or run it under paddle.no_grad()"
    )


_ATTENTION = attention_operator("attention", _forward, "attention_backward", learned=4)
_DECODE = Operator(
    "decode_attention",
    lambda *inputs: run_forward("decode_attention", inputs),
    _refuse_gradient,
    lambda *_: (),
    2,
)
