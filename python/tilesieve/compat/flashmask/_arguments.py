"""FlashMask's rules for arguments, where they are narrower than Tilesieve's. The library checks the rest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tilesieve._common.dialect import Dialect, Tensor, type_name
from tilesieve.compat.flashmask._frameworks import dialect_of

_LARGE_HEAD_SIZES = ((192, 128), (256, 256), (512, 512), (576, 512))


@contextmanager
def invalid_input_asserts() -> Iterator[None]:
    """FlashMask reports invalid input with AssertionError."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise AssertionError(str(error)) from None


def dialect_asserted(name: str, value: object) -> Dialect:
    with invalid_input_asserts():
        return dialect_of(name, value)


def refuse(**arguments: object) -> None:
    """For arguments that Tilesieve has no equivalent of."""
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(f"{name} is given, but Tilesieve takes only None for it")


def check_axes(dialect: Dialect, name: str, value: Any, axes: int) -> None:
    if not isinstance(value, dialect.tensor_type):
        raise TypeError(f"{name} must be a {dialect.name}.Tensor, got {type_name(value)}")
    if value.ndim != axes:
        raise ValueError(f"{name} must have {axes} axes, got shape {list(value.shape)}")


def check_exactly(
    dialect: Dialect, name: str, value: Tensor, shape: Sequence[int], dtype: object, device: object
) -> None:
    check_axes(dialect, name, value, len(shape))
    if (tuple(value.shape), value.dtype, value.device) != (tuple(shape), dtype, device):
        raise ValueError(
            f"{name} must be {dtype} {list(shape)} on {device}, "
            f"got {value.dtype} {list(value.shape)} on {value.device}"
        )


def check_inputs(dialect: Dialect, q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_axes(dialect, name, tensor, 4)
    # What FlashMask refuses too is invalid input, not a missing kernel.
    if q.dtype not in (dialect.module.float16, dialect.module.bfloat16) and (
        q.is_cuda or q.element_size() == 1
    ):
        raise ValueError(f"q must be float16 or bfloat16, or wider on the CPU; got {q.dtype}")
    sizes = (q.shape[3], v.shape[3])
    if q.is_cuda and sizes not in _LARGE_HEAD_SIZES and any(size > 128 or size % 8 for size in sizes):
        raise ValueError(
            f"the head sizes of q and v must be multiples of 8 up to 128, or one of {_LARGE_HEAD_SIZES}; "
            f"got {sizes}"
        )


def check_indices(
    dialect: Dialect, indices: Tensor, batch: int, kv_heads: int, keys: int, causal: bool
) -> None:
    check_axes(dialect, "startend_row_indices", indices, 4)
    if indices.dtype != dialect.module.int32:
        raise ValueError(f"startend_row_indices must be int32, got {indices.dtype}")
    if tuple(indices.shape[:3]) not in ((batch, 1, keys), (batch, kv_heads, keys)):
        raise ValueError(
            "startend_row_indices must be [batch, 1 or KV heads, keys, n] = "
            f"[{batch}, 1 or {kv_heads}, {keys}, n], got {list(indices.shape)}"
        )
    check_form(indices, causal)


def check_form(indices: Tensor, causal: bool) -> None:
    forms = (1, 2) if causal else (2, 4)
    if indices.shape[3] not in forms:
        raise ValueError(
            f"startend_row_indices must hold {forms[0]} or {forms[1]} bounds a key if causal={causal}, "
            f"got {indices.shape[3]}"
        )
