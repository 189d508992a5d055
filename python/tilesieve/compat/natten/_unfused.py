"""The two halves of neighborhood attention that NATTEN had up to 0.17, with heads first."""

import math

import torch
from torch import Tensor

import tilesieve
from tilesieve.compat.natten._arguments import (
    Flags,
    Sizes,
    check_tensors,
    for_axes,
    window_of,
    without_autocast,
)


def _check_additional(name: str, additional: Tensor, like: Tensor) -> None:
    check_tensors(4, **{name: additional})
    batch, heads, *_, size = like.shape
    if (*additional.shape[:2], additional.shape[3]) != (batch, heads, size):
        raise ValueError(
            f"{name} has shape {list(additional.shape)}, but must be [{batch}, {heads}, tokens, {size}]"
        )
    if additional.dtype != like.dtype or additional.device != like.device:
        raise ValueError(
            f"{name} is {additional.dtype} on {additional.device}, but must be {like.dtype} on {like.device}"
        )


def _times(rows: Tensor, matrix: Tensor) -> Tensor:
    """Multiply [batch, heads, *grid, n] by [batch, heads, n, m]."""
    return torch.unflatten(rows.flatten(2, -2) @ matrix, 2, rows.shape[2:-1])


def _scores(
    query: Tensor,
    key: Tensor,
    kernel_size: Sizes,
    dilation: Sizes | None = 1,
    additional_keys: Tensor | None = None,
    is_causal: Flags | None = False,
    rpb: Tensor | None = None,
) -> Tensor:
    """Return unscaled logits: one for each key of the window, in row-major order, then each additional key.

    `query` and `key` are [batch, heads, *grid, size], `additional_keys` is [batch, heads, tokens, size], and
    `rpb` is [heads, 2 * kernel_size - 1 for each axis]. A slot that causality hides holds -inf.
    """
    check_tensors(query.ndim, key=key)
    window = window_of(query.ndim - 3, kernel_size, 1, dilation, is_causal)
    with without_autocast(query):
        scores = tilesieve.neighborhood_scores(
            query.movedim(1, -2), key.movedim(1, -2), window.size, **window.options(), bias=rpb
        ).movedim(-2, 1)
        if additional_keys is None:
            return scores.contiguous()  # the softmax that follows would make this copy otherwise
        _check_additional("additional_keys", additional_keys, query)
        return torch.cat([scores, _times(query, additional_keys.mT)], -1)


def _weighted_sum(
    attn: Tensor,
    value: Tensor,
    kernel_size: Sizes,
    dilation: Sizes | None = 1,
    additional_values: Tensor | None = None,
    is_causal: Flags | None = False,
) -> Tensor:
    """Return the sum of each window's values and the additional ones, weighted by `attn`.

    `attn` is laid out like the logits and need not be normalised. `value` is [batch, heads, *grid, size], and
    `additional_values` is [batch, heads, tokens, size].
    """
    check_tensors(attn.ndim, value=value)
    window = window_of(attn.ndim - 3, kernel_size, 1, dilation, is_causal)
    slots, additional = math.prod(window.size), 0
    if additional_values is not None:
        _check_additional("additional_values", additional_values, value)
        additional = additional_values.shape[2]
    if attn.shape[-1] != slots + additional:
        raise ValueError(
            f"attn has {attn.shape[-1]} weights for each query, but must have {slots} for the window "
            f"and {additional} for additional values"
        )
    attn = attn.to(value.dtype)  # under autocast, a softmax gives float32
    with without_autocast(value):
        weights = attn if additional_values is None else attn[..., :slots]
        out = tilesieve.neighborhood_sum(
            weights.movedim(1, -2), value.movedim(1, -2), window.size, **window.options()
        ).movedim(-2, 1)
        return out if additional_values is None else out + _times(attn[..., slots:], additional_values)


na1d_qk = for_axes(1, _scores, "na1d_qk")
na2d_qk = for_axes(2, _scores, "na2d_qk")
na3d_qk = for_axes(3, _scores, "na3d_qk")
na1d_av = for_axes(1, _weighted_sum, "na1d_av")
na2d_av = for_axes(2, _weighted_sum, "na2d_av")
na3d_av = for_axes(3, _weighted_sum, "na3d_av")
