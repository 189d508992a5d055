"""FlashMask's two copy helpers, for the tensors of either framework."""

from tilesieve._common.dialect import Tensor
from tilesieve.compat.flashmask._arguments import check_axes, check_exactly
from tilesieve.compat.flashmask._frameworks import dialect_of

__all__ = ["accum_zero_axis1_kv", "bshd_slice_contiguous_kv"]


def bshd_slice_contiguous_kv(key: Tensor, value: Tensor, start: int, length: int) -> list[Tensor]:
    """Return contiguous copies of some tokens of two [batch, tokens, heads, size] tensors."""
    dialect = dialect_of("key", key)
    check_axes(dialect, "key", key, 4)
    check_exactly(dialect, "value", value, key.shape, key.dtype, key.device)
    _check_range("key", key.shape[1], start, length)
    parts = (x.detach()[:, start : start + length] for x in (key, value))
    return [part.clone() if part.is_contiguous() else part.contiguous() for part in parts]


def accum_zero_axis1_kv(
    dk_accum: Tensor,
    dv_accum: Tensor,
    start: int,
    length: int,
    dk_hdim: int,
    dv_hdim: int,
    dk_split: bool,
    dv_split: bool,
) -> None:
    """Zero the tokens from `start` to `start + length` of two float32 [batch, heads, tokens * hdim] buffers.

    With its split flag, a buffer's last axis is two such planes, one after the other, and both are cleared.
    """
    dialect = dialect_of("dk_accum", dk_accum)
    spans = []
    for name, buffer, size, planes in (
        ("dk_accum", dk_accum, dk_hdim, 2 if dk_split else 1),
        ("dv_accum", dv_accum, dv_hdim, 2 if dv_split else 1),
    ):
        check_axes(dialect, name, buffer, 3)
        check_exactly(dialect, name, buffer, buffer.shape, dialect.float32, dk_accum.device)
        if size < 1 or buffer.shape[2] % (planes * size):
            raise ValueError(
                f"{name}'s last axis must hold {planes} plane(s) of tokens of size {size}, "
                f"got {buffer.shape[2]} elements"
            )
        tokens = buffer.shape[2] // (planes * size)
        _check_range(name, tokens, start, length)
        spans += [(buffer, (plane * tokens + start) * size, length * size) for plane in range(planes)]
    for buffer, first, count in spans:
        buffer[:, :, first : first + count] = 0


def _check_range(name: str, tokens: int, start: int, length: int) -> None:
    if start < 0 or length < 0 or start + length > tokens:
        raise ValueError(f"start={start} and length={length} must lie within the {tokens} tokens of {name}")
