"""The Mask class."""

from typing import Any

from paddle import Tensor

from tilesieve._common.dialect import type_name
from tilesieve._common.mask import PreparedMask, expand, operands_of, prepare
from tilesieve.paddle._dialect import PADDLE
from tilesieve.paddle._operands import ascending


class Mask(PreparedMask):
    """Which keys each query sees, in the form that the kernels read. Made by `tilesieve.paddle.masks`."""

    def to_dense(self) -> Tensor:
        """Return bool [batch, heads, queries, keys], true where the query sees the key."""
        return expand(PADDLE, self._storage, ascending(self._blocks), self._query_length, self._key_length)


def build(name: str, description: tuple[Any, ...], device: Any) -> Tensor:
    return prepare(PADDLE, name, tuple(map(ascending, description)), device)


def mask_operands(mask: object) -> tuple[tuple[Tensor | None, Tensor | None], tuple[int, int]]:
    if mask is not None and not isinstance(mask, Mask):
        raise TypeError(
            f"mask is a {type_name(mask)}, but without a group must be None or come from "
            "tilesieve.paddle.masks"
        )
    return operands_of(mask)
