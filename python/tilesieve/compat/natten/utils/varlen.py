"""Turns sequence lengths into the other form that `attention` takes."""

import torch
from torch import Tensor

from tilesieve.compat.natten._arguments import check_paired, check_tensors
from tilesieve.compat.natten._sequences import check_packed, offsets_of

__all__ = ["generate_varlen_parameters"]


def generate_varlen_parameters(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seqlens_Q: Tensor | None = None,
    seqlens_KV: Tensor | None = None,
) -> tuple[Tensor, Tensor, int, int] | tuple[None, None, int, int]:
    """Return the offsets of the queries and of the keys, then the longest sequence of each.

    This waits for the device, so it cannot be compiled. `attention` takes the lengths without waiting.
    """
    check_tensors(4, query=query, key=key, value=value)
    check_paired(seqlens_Q=seqlens_Q, seqlens_KV=seqlens_KV)
    if seqlens_Q is None or seqlens_KV is None:
        return None, None, 0, 0
    if torch.compiler.is_compiling():
        raise RuntimeError(
            "generate_varlen_parameters reads lengths back from the device; call it outside torch.compile, "
            "or pass seqlens_Q and seqlens_KV to attention"
        )
    check_packed(query, seqlens_Q=seqlens_Q, seqlens_KV=seqlens_KV)
    return offsets_of(seqlens_Q), offsets_of(seqlens_KV), int(seqlens_Q.max()), int(seqlens_KV.max())
