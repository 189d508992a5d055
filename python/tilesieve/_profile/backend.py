"""What each family offers the profiler."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tilesieve.bench._machine import forcing_warp_level
from tilesieve.bench._results import OURS
from tilesieve.bench._timing import Call

WARP_LEVEL = "warp-level"


class Passes(NamedTuple):
    """A back end that is set up, and has run its forward pass once."""

    out: Tensor
    forward: Call
    backward: Call | None = None
    calls: int = 1  # in one run of a pass


class Backend(NamedTuple):
    name: str
    summary: str
    set_up: Callable[[], Passes]
    obstacle: str | None = None  # why it cannot take this problem
    departure: str | None = None  # how what it computes differs from the problem
    is_default: bool = True
    plan: Callable[[], list[str]] | None = None

    @property
    def is_ours(self) -> bool:
        return self.name in (OURS, WARP_LEVEL)


class Subject(NamedTuple):
    title: str
    backends: list[Backend]
    flush: bool = True  # false where the calls keep their own data out of L2


def held_to_warp_level(held: bool) -> AbstractContextManager[None]:
    """Otherwise the switch is left alone, so that TILESIEVE_WARP_LEVEL stays in force."""
    return forcing_warp_level(True) if held else nullcontext()


def our_backends(device: str, set_up: Callable[..., Passes], plan: Callable[..., list[str]]) -> list[Backend]:
    """Both functions take the keyword `warp_level`."""
    is_hopper = device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    return [
        Backend(
            OURS,
            "our kernels, as the library chooses them",
            partial(set_up, warp_level=False),
            plan=partial(plan, warp_level=False),
        ),
        Backend(
            WARP_LEVEL,
            "our kernels for other GPUs than Hopper",
            partial(set_up, warp_level=True),
            obstacle=None if is_hopper else "it is a choice only on Hopper",
            is_default=False,
            plan=partial(plan, warp_level=True),
        ),
    ]
