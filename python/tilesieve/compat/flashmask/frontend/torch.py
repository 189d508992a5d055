"""FlashMask's PyTorch front end."""

from __future__ import annotations

import torch

from tilesieve.compat.flashmask._attention import attend
from tilesieve.torch._dialect import TORCH

__all__ = ["flashmask_attention"]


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
    window_size: int | tuple[int, int] | None = None,
    block_mask: torch.Tensor | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Attention in which each key names the query rows that cannot see it.

    Args:
        q: [batch, queries, heads, size].
        k: [batch, keys, KV heads, size].
        v: [batch, keys, KV heads, value size]. It may be `k[..., :value size]`.
        startend_row_indices: int32 [batch, 1 or KV heads, keys, n], as in `tilesieve.masks.intervals`.
        causal: also hide key j from query i if j > i + keys - queries.
        softmax_scale: `size ** -0.5` if None.
        learnable_sink: [heads], one more logit in every row's softmax.
        return_lse: also return the log-sum-exp, [batch, heads, queries], which carries no gradient.
        group: the ranks that share the sequence. k and v are then this rank's too, and the indices have a
            column for the keys of all ranks in turn, with bounds that count this rank's queries.
        window_size: from FlashMask 3, in place of `startend_row_indices`. Query i sees the keys from
            i - left to i + right, both included; one number is both sides.
        block_mask: from FlashMask 3, beside either of those two. int32 [batch, the mask's heads,
            ceil(queries / 128), ceil(keys / 128)], 0 for a hidden square.

    Raises:
        AssertionError: on invalid input, as FlashMask does; ValueError over a group.
        NotImplementedError: on input that FlashMask takes and Tilesieve does not.
    """
    out, lse = attend(
        TORCH,
        q,
        k,
        v,
        startend_row_indices,
        causal,
        softmax_scale,
        learnable_sink,
        group,
        window_size,
        block_mask,
    )
    return (out, lse) if return_lse else out
