"""Counts the work under `startend_row_indices`, and makes a rank's own indices of them."""

from itertools import accumulate
from typing import Any

from tilesieve._common.dialect import Tensor
from tilesieve._parallel.framework import Framework
from tilesieve._parallel.layout import BLOCK
from tilesieve._parallel.tiles import MaskParts, count_tiles
from tilesieve.compat.flashmask._arguments import check_axes
from tilesieve.compat.flashmask._frameworks import dialect_of, front_end, group_tools
from tilesieve.compat.flashmask.cp_balance._assignment import (
    Bucket,
    assign_tasks_heap,
    assign_tasks_ipo,
    listed,
)


def balance_flashmask_input(
    startend_row_indices: Tensor,
    cp_size: int,
    cp_rank: int,
    balance_chunk_size: int = 2048,
    q_block_size: int = 128,
    k_block_size: int = 128,
    use_ipo: bool = False,
) -> tuple[Tensor, list[Bucket]]:
    """Return the indices of this rank's queries against all ranks' keys in turn, and every rank's chunks.

    `startend_row_indices` is those of the whole sequence, int32 [batch, heads, tokens, 2 or 4], not causal.
    All ranks find the same chunks, with no communication.
    """
    if not 0 <= cp_rank < cp_size:
        raise ValueError(f"cp_rank is {cp_rank}, but must count from 0 to below cp_size, {cp_size}")
    by_head = _weights(startend_row_indices, balance_chunk_size)
    tasks = [(sum(weights), chunk) for chunk, weights in enumerate(zip(*by_head, strict=True))]
    buckets, _, _ = (assign_tasks_ipo if use_ipo else assign_tasks_heap)(tasks, cp_size)
    chunks = [[chunk for _, chunk in bucket] for bucket in buckets]
    order = [chunk for each in chunks for chunk in each]
    reordered = indices_rerank_cuda(startend_row_indices, order, balance_chunk_size)
    return indices_to_chunks_cuda(reordered, chunks[cp_rank], balance_chunk_size), buckets


def get_q_workload(
    start_row_indices: Tensor, q_chunk_size: int, m_block_size: int, n_block_size: int
) -> Tensor:
    """Return int32 [1, heads, chunks, 2], of (tiles that the chunk's queries meet over the batch, its index).

    The block sizes describe FlashMask's kernels. Ours skip tiles of 128 by 128, so those are counted.
    """
    by_head = _weights(start_row_indices, q_chunk_size)
    numbers = [x for weights in by_head for chunk, weight in enumerate(weights) for x in (weight, chunk)]
    _, heads, tokens, _ = start_row_indices.shape
    return _framework(start_row_indices).integers(numbers).reshape([1, heads, tokens // q_chunk_size, 2])


def indices_rerank_cuda(startend_row_indices: Tensor, indices: Any, balance_chunk_size: int = 2048) -> Tensor:
    """Put the chunks of keys in the order `indices`."""
    framework = _framework(startend_row_indices)
    count, order = _chunk_count(startend_row_indices, balance_chunk_size), listed(indices)
    if sorted(order) != list(range(count)):
        raise ValueError(f"indices must name each of the {count} chunks once, got {order}")
    batch, heads, _, bounds = shape = startend_row_indices.shape
    chunks = startend_row_indices.reshape([batch, heads, count, balance_chunk_size * bounds])
    return framework.take(chunks, 2, framework.integers(order)).reshape(shape)


def indices_to_chunks_cuda(startend_row_indices: Tensor, bucket_idx: Any, chunksize: int = 2048) -> Tensor:
    """Turn each bound into the number of rows below it that lie in the chunks `bucket_idx`."""
    framework, own = _framework(startend_row_indices), listed(bucket_idx)
    if chunksize < 1 or min(own, default=0) < 0 or len(set(own)) != len(own):
        raise ValueError(
            f"bucket_idx must name distinct chunks of a positive size, got {own} and {chunksize}"
        )
    is_own = [0] * (max(own, default=-1) + 2)  # the last stands for all that follow
    for chunk in own:
        is_own[chunk] = 1
    bounds = startend_row_indices.flatten().clip(min=0)
    chunks = (bounds // chunksize).clip(max=len(is_own) - 1)
    below, inside = (
        framework.take(framework.integers(table), 0, chunks)
        for table in (list(accumulate(is_own, initial=0)), is_own)
    )
    return (below * chunksize + inside * (bounds % chunksize)).reshape(startend_row_indices.shape)


def _framework(indices: Tensor) -> Framework:
    dialect = dialect_of("startend_row_indices", indices)
    check_axes(dialect, "startend_row_indices", indices, 4)
    if indices.dtype != dialect.module.int32:
        raise ValueError(f"startend_row_indices must be int32, got {indices.dtype}")
    return group_tools(dialect).framework(indices.device)


def _chunk_count(indices: Tensor, chunk_size: int) -> int:
    tokens: int = indices.shape[2]
    if chunk_size < 1 or tokens % chunk_size:
        raise ValueError(f"the chunk size must divide the {tokens} tokens, got {chunk_size}")
    return tokens // chunk_size


def _weights(indices: Tensor, chunk_size: int) -> list[list[int]]:
    """For each head, those of its chunks."""
    framework = _framework(indices)
    count, (rows, rest) = _chunk_count(indices, chunk_size), divmod(chunk_size, BLOCK)
    if rest:
        raise ValueError(f"the chunk size must be a multiple of {BLOCK}, got {chunk_size}")
    intervals = front_end(dialect_of("startend_row_indices", indices)).masks.intervals
    masks = [MaskParts.of(intervals(indices[:, head : head + 1])) for head in range(indices.shape[1])]
    return [
        [sum(tiles[chunk * rows : (chunk + 1) * rows]) for chunk in range(count)]
        for tiles, _ in count_tiles(framework, masks)
    ]
