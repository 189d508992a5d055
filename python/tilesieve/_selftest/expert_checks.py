"""How the experts' results are judged: element by element, so that one misplaced scale cannot hide."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from tilesieve._selftest.results import Check
from tilesieve.bench._moe.check import _quantized
from tilesieve.bench._moe.measure import CONTENDERS

TOLERANCE = CONTENDERS["w4a16"].tolerance


class Expected(NamedTuple):
    values: Tensor
    sizes: Tensor  # what an error is measured against, since terms may cancel


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """In this mode PyTorch fills new outputs and scratch with NaN, or with bytes of 0xff."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")  # use_deterministic_algorithms would import the compiler
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def quantized(rows: Tensor, global_scale: Tensor) -> Tensor:
    """code * scale, under a global scale that is a power of two."""
    return _quantized(rows.float() * global_scale)


def product(rows: Tensor, matrix: Tensor, alpha: Tensor) -> Expected:
    values = rows.double() @ matrix.double().T * alpha
    typical = (rows.float().square() @ matrix.float().square().T).sqrt() * alpha
    return Expected(values, values.abs().maximum(typical))


def close(name: str, actual: Tensor, expected: Expected) -> Check:
    differences = (actual.cpu().double() - expected.values).abs()
    errors = torch.where(differences == 0, 0, differences / expected.sizes).nan_to_num(torch.inf, torch.inf)
    return Check(name, float(errors.max()), TOLERANCE, _where(errors > TOLERANCE))


def equal(name: str, actual: Tensor, expected: Tensor) -> Check:
    """The error is the number of elements that differ."""
    wrong = actual.cpu() != expected.cpu()
    return Check(name, int(wrong.count_nonzero()), 0, _where(wrong))


def _where(wrong: Tensor) -> str:
    places = wrong.nonzero()
    if len(places) == 0:
        return ""
    return f"{len(places)} of {list(wrong.shape)} wrong, from {places[0].tolist()} to {places[-1].tolist()}"


def require_order(is_native: bool, wanted: bool) -> None:
    """The order of the packed weights picks the kernel, so without this a pass could be another kernel's."""
    if is_native != wanted:
        raise RuntimeError(f"the weights were {'not ' * wanted}packed for the native FP4 kernels")
