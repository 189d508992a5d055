"""The norms' passes. They allocate, and the C++ library checks the arguments."""

from collections.abc import Callable
from typing import Any

from tilesieve._common.dialect import Tensor

Gradients = tuple[Tensor, ...]  # None for those not wanted

_MOST_AXES = 5  # the library follows four unrelated strides from row to row


def readable(x: Tensor) -> Tensor:
    """`x`, or a copy if the library cannot follow its strides."""
    if x.is_contiguous():
        return x
    if x.stride(-1) != 1 and x.shape[-1] != 1:
        return x.contiguous()
    if x.ndim > _MOST_AXES:
        return x.flatten(0, -_MOST_AXES).view(x.shape)
    return x


def _readable_poly(
    x: Tensor,
    mul: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    scores: Tensor | None,
    offsets: Tensor | None,
    ids: Tensor | None,
    expert_map: Tensor | None,
    first_expert: int,
    eps: float,
    clamp: float | None,
) -> tuple[Any, ...]:
    return (
        readable(x),
        None if mul is None else readable(mul),
        weight.contiguous(),
        bias.contiguous(),
        None if scores is None else scores.contiguous(),
        None if offsets is None else offsets.contiguous(),
        None if ids is None else ids.contiguous(),
        None if expert_map is None else expert_map.contiguous(),
        first_expert,
        eps,
        clamp,
    )


class NormPasses:
    def __init__(
        self, library_for: Callable[[Tensor], Any], new_like: Callable[[Tensor], Tensor], uint8: object
    ) -> None:
        """`new_like` makes a contiguous tensor."""
        self._library_for, self._new_like, self._uint8 = library_for, new_like, uint8

    def rms(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        out = self._new_like(x)
        self._library_for(x).rms_norm_forward(
            readable(x), None if weight is None else weight.contiguous(), eps, out
        )
        return out

    def add_rms(
        self, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        out, total = self._new_like(x), self._new_like(x)
        weight = None if weight is None else weight.contiguous()
        self._library_for(x).add_rms_norm_forward(readable(x), readable(residual), weight, eps, out, total)
        return out, total

    def rms_gradients(
        self,
        x: Tensor,
        weight: Tensor | None,
        eps: float,
        d_out: Tensor,
        d_sum: Tensor | None,
        weight_gradient: bool,
    ) -> Gradients:
        native, d_x = self._library_for(x), self._new_like(x)
        d_weight = workspace = None
        if weight is not None:
            weight = weight.contiguous()
            if weight_gradient:
                d_weight = self._new_like(weight)
                workspace = x.new_empty(native.rms_norm_backward_workspace(x), dtype=self._uint8)
        d_sum = None if d_sum is None else readable(d_sum)
        native.rms_norm_backward(readable(x), weight, eps, readable(d_out), d_sum, d_x, d_weight, workspace)
        return d_x, d_weight

    def poly(self, *inputs: Any) -> Tensor:
        out = self._new_like(inputs[0])
        self._library_for(out).poly_norm_forward(*_readable_poly(*inputs), True, out)
        return out

    def poly_gradients(
        self, d_out: Tensor, parameter_gradients: bool, score_gradient: bool, *inputs: Any
    ) -> Gradients:
        x, mul, weight, bias, scores = inputs[:5]
        native = self._library_for(x)
        d_weight = d_bias = workspace = None
        if parameter_gradients:
            d_weight, d_bias = self._new_like(weight), self._new_like(bias)
            workspace = x.new_empty(native.poly_norm_backward_workspace(x), dtype=self._uint8)
        d_mul = None if mul is None else self._new_like(mul)
        gradients = (
            self._new_like(x),
            d_mul,
            d_weight,
            d_bias,
            self._new_like(scores) if score_gradient else None,
        )
        native.poly_norm_backward(*_readable_poly(*inputs), readable(d_out), *gradients, workspace)
        return gradients
