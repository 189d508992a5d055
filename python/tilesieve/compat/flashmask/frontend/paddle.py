"""FlashMask's Paddle front end."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from tilesieve.compat.flashmask._arguments import check_form
from tilesieve.compat.flashmask._attention import attend
from tilesieve.compat.flashmask._group import faults_reach, several_ranks
from tilesieve.paddle._dialect import PADDLE
from tilesieve.paddle._entry import entry_point

__all__ = ["flashmask_attention"]


@entry_point
def flashmask_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    startend_row_indices: Tensor | None = None,
    *,
    dropout: float = 0.0,
    causal: bool = False,
    window_size: int | tuple[int, int] | None = None,
    return_softmax_lse: bool = False,
    return_seed_offset: bool = False,
    fixed_seed_offset: None = None,
    rng_name: str = "",
    training: bool = True,
    name: None = None,
    softmax_scale: float | None = None,
    block_mask: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    group: Any = None,
) -> Tensor | list[Tensor]:
    """Attention in which each key names the query rows that cannot see it.

    The arguments are those of the PyTorch front end, but `return_softmax_lse` gives the list [out, lse].
    `dropout`, `name` and those from `return_seed_offset` to `training` must keep their defaults.

    Raises:
        ValueError: if `startend_row_indices` has the wrong number of bounds for a key.
        AssertionError: on other invalid input.
    """
    with faults_reach(PADDLE, several_ranks(group), query):
        for argument, is_default in (
            ("dropout", dropout == 0),
            ("return_seed_offset", not return_seed_offset),
            ("fixed_seed_offset", fixed_seed_offset is None),
            ("rng_name", rng_name == ""),
            ("training", training),
            ("name", name is None),
        ):
            if not is_default:
                raise AssertionError(f"{argument} must keep its default value, as in FlashMask 4.0")
        indices = startend_row_indices
        if isinstance(indices, Tensor) and indices.ndim == 4:
            check_form(indices, causal)
    out, lse = attend(
        PADDLE,
        query,
        key,
        value,
        indices,
        causal,
        softmax_scale,
        learnable_sink,
        group,
        window_size,
        block_mask,
    )
    return [out, lse] if return_softmax_lse else out
