"""A prepared mask, and the library's calls that make and read one."""

import math
from typing import Any, NoReturn, TypeVar

from tilesieve._common.dialect import Dialect, Tensor
from tilesieve._native import library

BLOCK = 128  # the side of a block mask's squares

M = TypeVar("M", bound="PreparedMask")


class PreparedMask:
    """The base of each front end's Mask."""

    def __init__(
        self, storage: Tensor, query_length: int, key_length: int, _blocks: Tensor | None = None
    ) -> None:
        self._storage = storage
        self._blocks = _blocks
        # A length that came as a tensor would otherwise be read back in every attention call.
        self._query_length = int(query_length)
        self._key_length = int(key_length)

    @property
    def query_length(self) -> int:
        return self._query_length

    @property
    def key_length(self) -> int:
        return self._key_length

    @property
    def batch(self) -> int:
        """The batch size that the mask serves; 1 serves any."""
        return distinct_masks(self._storage, self._blocks)[0]

    @property
    def heads(self) -> int:
        """The number of distinct masks in a batch entry, each for an equal share of the query heads."""
        return distinct_masks(self._storage, self._blocks)[1]

    @property
    def device(self) -> Any:
        return self._storage.device

    def __repr__(self) -> str:
        return (
            f"Mask(batch={self.batch}, heads={self.heads}, query_length={self.query_length}, "
            f"key_length={self.key_length}, device='{self.device}')"
        )

    def __copy__(self: M) -> M:
        return self

    def __deepcopy__(self: M, memo: object) -> M:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Mask cannot be pickled, since its layout is private to one build of Tilesieve; "
            "save or send the arguments that built it, and build it again"
        )


def operands_of(mask: PreparedMask | None) -> tuple[tuple[Tensor | None, Tensor | None], tuple[int, int]]:
    """The tensors and the lengths, as the library takes them."""
    if mask is None:
        return (None, None), (0, 0)
    return (mask._storage, mask._blocks), (mask.query_length, mask.key_length)


def distinct_masks(storage: Tensor, blocks: Tensor | None) -> tuple[int, int]:
    """The batch entries and heads that the two together tell apart."""
    batch, heads, _ = storage.shape
    if blocks is None:
        return batch, heads
    return blocks.shape[0] if batch == 1 else batch, math.lcm(int(heads), int(blocks.shape[1]))


def with_blocks(mask: M, keep: Tensor) -> M:
    """`keep` is bool, with four axes."""
    rows, columns = ((length + BLOCK - 1) // BLOCK for length in (mask.query_length, mask.key_length))
    batch, heads, *squares = keep.shape
    if squares != [rows, columns] or heads == 0:
        raise ValueError(
            f"keep has shape {list(keep.shape)}, but for {mask.query_length} queries and "
            f"{mask.key_length} keys it must be [batch, heads, {rows}, {columns}] with at least one head"
        )
    if batch != 1 and mask.batch != 1 and batch != mask.batch:
        raise ValueError(
            f"keep has batch size {batch} and mask {mask.batch}, but they must match, or one must be 1"
        )
    if keep.device != mask.device:
        raise ValueError(f"keep is on {keep.device}, but must be on mask's device, {mask.device}")
    if (earlier := mask._blocks) is not None:
        common = math.lcm(int(heads), int(earlier.shape[1]))
        keep = _with_heads(keep, common) & _with_heads(earlier, common)
    return type(mask)(mask._storage, mask.query_length, mask.key_length, keep)


def _with_heads(blocks: Tensor, heads: int) -> Tensor:
    batch, own, rows, columns = blocks.shape
    return blocks.unsqueeze(2).expand([batch, own, heads // own, rows, columns]).flatten(1, 2)


def prepare(dialect: Dialect, name: str, description: tuple[Any, ...], device: Any) -> Tensor:
    """Return the storage that the library's builder `name` makes of these arguments."""
    *shape, workspace_bytes = getattr(library(), f"{name}_check")(*description)
    empty = dialect.module.empty
    storage = empty(shape, dtype=dialect.module.int32, device=device)
    workspace = empty([workspace_bytes], dtype=dialect.uint8, device=device) if workspace_bytes else None
    if storage.is_cuda:
        description = tuple(_on_gpu(dialect, each, device) for each in description)
    getattr(dialect.library_for(storage), name)(storage, workspace, *description)
    return storage


def _on_gpu(dialect: Dialect, argument: Any, device: Any) -> Any:
    if not isinstance(argument, dialect.tensor_type) or argument.is_cuda:
        return argument
    if dialect.module.cuda.is_current_stream_capturing():
        raise ValueError(
            "a mask is being built from a list or a CPU tensor during CUDA graph capture, "
            f"but a graph can replay only tensors that are on {device}"
        )
    return dialect.upload(argument, device)


def empty_pairs(dialect: Dialect, storage: Tensor, blocks: Tensor | None, *lengths: int) -> Tensor:
    return storage.new_empty((*distinct_masks(storage, blocks), *lengths), dtype=dialect.module.bool)


def expand(dialect: Dialect, storage: Tensor, blocks: Tensor | None, *lengths: int) -> Tensor:
    """`lengths` are those of the queries and the keys."""
    visible = empty_pairs(dialect, storage, blocks, *lengths)
    dialect.library_for(storage).mask_expand(storage, blocks, *lengths, visible)
    return visible
