"""FlashMask's PyTorch front end."""

from __future__ import annotations

import torch

import tilesieve
from tilesieve import masks

__all__ = ["flashmask_attention"]

_LARGE_HEAD_SIZES = ((192, 128), (256, 256), (512, 512), (576, 512))


def flashmask_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    startend_row_indices: torch.Tensor | None = None,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    learnable_sink: torch.Tensor | None = None,
    return_lse: bool = False,
    group: torch.distributed.ProcessGroup | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Attention in which each key names the query rows that cannot see it.

    Args:
        q: [batch, queries, heads, size].
        k: [batch, keys, KV heads, size].
        v: [batch, keys, KV heads, value size].
        startend_row_indices: int32 [batch, 1 or KV heads, keys, n], as in `tilesieve.masks.intervals`.
        causal: also hide key j from query i if j > i + keys - queries.
        softmax_scale: `size ** -0.5` if None.
        learnable_sink: [heads], one more logit in every row's softmax.
        return_lse: also return the log-sum-exp, [batch, heads, queries], which carries no gradient.
        group: None, or a process group of one rank.

    Raises:
        AssertionError: on invalid input, as FlashMask does.
        NotImplementedError: on input that FlashMask takes and Tilesieve does not.
    """
    if group is not None and group.size() > 1:
        raise NotImplementedError(
            f"group has {group.size()} ranks, but Tilesieve has no context parallelism; "
            "pass None or a group of one rank"
        )
    try:
        _check_inputs(q, k, v)
        mask = None
        if startend_row_indices is not None:
            _check_indices(startend_row_indices, k, causal)
            mask = masks.intervals(startend_row_indices, causal=causal, query_length=q.shape[1])
        # FlashMask's result has the dtype of q, whatever autocast says.
        with torch.autocast(q.device.type, enabled=False):
            out, lse = tilesieve.attention(
                q,
                k,
                v,
                mask,
                causal=causal and mask is None,
                scale=softmax_scale,
                sink=learnable_sink,
                return_lse=True,
            )
    except (TypeError, ValueError) as error:
        raise AssertionError(str(error)) from None
    return (out, lse.detach()) if return_lse else out


def _check_four_axes(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.ndim != 4:
        raise ValueError(f"{name} must have 4 axes, got shape {list(value.shape)}")


def _check_inputs(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        _check_four_axes(name, tensor)
    if not q.is_cuda:
        return
    # What FlashMask refuses too is invalid input, not a missing kernel.
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"q must be float16 or bfloat16 on a GPU, got {q.dtype}")
    sizes = (q.shape[3], v.shape[3])
    if sizes not in _LARGE_HEAD_SIZES and any(size > 128 or size % 8 for size in sizes):
        raise ValueError(
            f"the head sizes of q and v must be multiples of 8 up to 128, or one of {_LARGE_HEAD_SIZES}; "
            f"got {sizes}"
        )


def _check_indices(indices: torch.Tensor, k: torch.Tensor, causal: bool) -> None:
    """FlashMask's rules, which are narrower than those of `masks.intervals`."""
    _check_four_axes("startend_row_indices", indices)
    if indices.dtype != torch.int32:
        raise ValueError(f"startend_row_indices must be int32, got {indices.dtype}")
    batch, keys, kv_heads, _ = k.shape
    if indices.shape[:3] not in ((batch, 1, keys), (batch, kv_heads, keys)):
        raise ValueError(
            "startend_row_indices must be [batch, 1 or KV heads, keys, n] = "
            f"[{batch}, 1 or {kv_heads}, {keys}, n], got {list(indices.shape)}"
        )
    forms = (1, 2) if causal else (2, 4)
    if indices.shape[3] not in forms:
        raise ValueError(
            f"startend_row_indices must hold {forms[0]} or {forms[1]} bounds a key if causal={causal}, "
            f"got {indices.shape[3]}"
        )
