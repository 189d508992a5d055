"""What the work over a group asks of a framework."""

from collections.abc import Sequence
from typing import Any, Protocol

# A framework's tensor. Used here: shape, dtype, slices, arithmetic, clip, contiguous, reshape, to and tolist.
Array = Any


class Framework(Protocol):
    """Makes tensors on one device, by which it hashes. A dtype is a tensor's, or a name such as "int32"."""

    def library(self) -> Any: ...
    def is_deterministic(self) -> bool: ...
    def empty(self, shape: Sequence[int], dtype: Any) -> Array: ...
    def zeros(self, shape: Sequence[int], dtype: Any) -> Array: ...
    def take(self, x: Array, axis: int, indices: Array) -> Array: ...
    def concat(self, pieces: Sequence[Array], axis: int) -> Array: ...

    def integers(self, values: Sequence[int]) -> Array:
        """As int32, without waiting for the device."""

    def swapped(self, x: Array, axis: int) -> Array:
        """With `axis` and the first in each other's place."""
