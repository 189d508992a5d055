"""The forward pass, with the options that serve inference."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from tilesieve._common.dialect import Dialect, Tensor
from tilesieve.compat.flashmask._arguments import (
    check_axes,
    check_exactly,
    check_inputs,
    dialect_asserted,
    invalid_input_asserts,
    refuse,
)
from tilesieve.compat.flashmask._frameworks import front_end
from tilesieve.compat.flashmask._group import (
    check_over_group,
    checking,
    forward_over,
    several_ranks,
)
from tilesieve.compat.flashmask._masks import column_mask, column_mask_of_cache, window_mask, window_side
from tilesieve.compat.flashmask.cute.ops.workspace import FwdWorkspace
from tilesieve.compat.flashmask.cute.seqlen_info import SeqlenMeta

__all__ = ["_flash_attn_fwd"]

_BLOCK_SIZES = (16, 32, 64, 128)


def _flash_attn_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    learnable_sink: Tensor | None = None,
    m_block_size: int = 128,
    n_block_size: int = 128,
    num_threads: int = 384,
    num_splits: int | None = None,
    pack_gqa: bool | None = None,
    _compute_capability: int | None = None,
    block_sparse_tensors: None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    startend_row_indices: Tensor | None = None,
    block_logit: Tensor | None = None,
    block_size: int = 64,
    block_bos: None = None,
    group: Any = None,
    seqlen_meta: SeqlenMeta | None = None,
    workspace: FwdWorkspace | None = None,
    block_list: None = None,
) -> tuple[Tensor, Tensor]:
    """Return `(out, lse)`, whatever `return_lse` says. Neither has a gradient.

    The arguments from `m_block_size` to `_compute_capability` tune FlashMask's kernels and have no effect
    here. Those not listed are as in `flashmask_attention`.

    Args:
        window_size_left: a query sees so many keys behind its own, the last query being level with the last
            key in use. `window_size_right` counts those ahead.
        out: receives the result, as `lse` does.
        block_logit: float32 [batch, heads, queries, at least ceil(keys / block_size)]. It receives each
            block's largest visible score.
        seqlen_meta: the used lengths and the pages of a cache.
    """
    dialect, group = dialect_asserted("q", q), several_ranks(group)
    with checking(dialect, group, q):
        refuse(block_sparse_tensors=block_sparse_tensors, block_bos=block_bos, block_list=block_list)
        indices = startend_row_indices
        windowed = window_size_left is not None or window_size_right is not None
        if windowed and indices is not None:
            raise NotImplementedError(
                "startend_row_indices cannot be combined with a window_size_left or _right"
            )
        if group is not None:
            windows = {"window_size_left": window_size_left, "window_size_right": window_size_right}
            check_over_group(causal, indices, block_logit=block_logit, seqlen_meta=seqlen_meta, **windows)
        check_inputs(dialect, q, k, v)
        cache = _cache(dialect, seqlen_meta)
        keys = k.shape[1] * (1 if cache.page_table is None else cache.page_table.shape[1])
        cached = cache.seqused_k is not None or cache.page_table is not None
        if cached and block_logit is not None:
            raise NotImplementedError("block_logit cannot be combined with seqlen_meta")
        _check_destinations(dialect, q, v, out, lse)
        blocks = None if block_logit is None else _written_blocks(dialect, block_logit, block_size, q, keys)
        left = window_side("window_size_left", window_size_left)
        sides = left, window_side("window_size_right", window_size_right)

        mask = None
        if indices is not None and cached:
            mask = column_mask_of_cache(dialect, indices, q, k.shape[2], keys, causal)
        elif indices is not None:
            mask = column_mask(dialect, indices, q, k, causal, group)
        elif windowed and not cached:
            mask = window_mask(dialect, sides, q, k, causal)
        if workspace is not None:
            if not isinstance(workspace, FwdWorkspace):
                raise TypeError(f"workspace must be a FwdWorkspace, got {type(workspace).__name__}")
            workspace._check_call(q, v, keys, indices)

    with dialect.module.no_grad():
        options: dict[str, Any] = {"scale": softmax_scale, "sink": learnable_sink, "return_lse": True}
        with dialect.without_autocast(q), invalid_input_asserts() if group is None else nullcontext():
            if group is not None:
                results: Any = forward_over(
                    dialect, group, (q, k, v, learnable_sink), mask, causal, softmax_scale
                )
            elif cached:
                options |= {"lengths": cache.seqused_k, "page_table": cache.page_table, "window": sides}
                if workspace is not None and workspace._scratch is not None:
                    options["workspace"] = workspace._scratch
                results = front_end(dialect).decode_attention(q, k, v, mask, causal=causal, **options)
            else:
                options |= {"block_maxima": None if blocks is None else block_size}
                results = front_end(dialect).attention(
                    q, k, v, mask, causal=causal and mask is None, **options
                )

        if block_logit is not None:
            block_logit[..., :blocks] = results[2]
        return _deliver(results[0], out), _deliver(results[1], lse)


def _cache(dialect: Dialect, meta: SeqlenMeta | None) -> SeqlenMeta:
    if meta is None:
        return SeqlenMeta()
    if not isinstance(meta, SeqlenMeta):
        raise TypeError(f"seqlen_meta must be a SeqlenMeta, got {type(meta).__name__}")
    for name, tensor, axes in ("seqused_k", meta.seqused_k, 1), ("page_table", meta.page_table, 2):
        if tensor is not None:
            check_axes(dialect, name, tensor, axes)
            if tensor.dtype != dialect.module.int32:
                raise ValueError(f"{name} must be int32, got {tensor.dtype}")
    return meta


def _check_destinations(
    dialect: Dialect, q: Tensor, v: Tensor, out: Tensor | None, lse: Tensor | None
) -> None:
    batch, queries, heads, _ = q.shape
    if out is not None:
        check_exactly(dialect, "out", out, (batch, queries, heads, v.shape[3]), q.dtype, q.device)
    if lse is not None:
        check_exactly(dialect, "lse", lse, (batch, heads, queries), dialect.wide_dtype(q), q.device)


def _written_blocks(dialect: Dialect, block_logit: Tensor, block_size: int, q: Tensor, keys: int) -> int:
    """How many of `block_logit`'s blocks have keys."""
    if block_size not in _BLOCK_SIZES:
        error = NotImplementedError if block_size in (1, 2, 4, 8) else ValueError
        raise error(f"block_size must be one of {_BLOCK_SIZES}, got {block_size!r}")
    batch, queries, heads, _ = q.shape
    count = (keys + block_size - 1) // block_size
    check_axes(dialect, "block_logit", block_logit, 4)
    shape = batch, heads, queries, max(count, block_logit.shape[3])
    check_exactly(dialect, "block_logit", block_logit, shape, dialect.float32, q.device)
    return count


def _deliver(result: Tensor, destination: Tensor | None) -> Tensor:
    if destination is None:
        return result
    destination[...] = result
    return destination
