"""Where each sequence's keys lie in a cache."""

from typing import NamedTuple

from tilesieve._common.dialect import Tensor

__all__ = ["SeqlenMeta"]


class SeqlenMeta(NamedTuple):
    """Each is int32, on the cache's device."""

    seqused_k: Tensor | None = None  # [batch]: the keys in use
    page_table: Tensor | None = None  # [batch, max pages]; k and v are then [pages, page size, heads, size]
    num_splits_dynamic: Tensor | None = (
        None  # [batch]; no effect, since the kernel shares the work out itself
    )
