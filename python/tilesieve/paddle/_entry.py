"""What every public function does first."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from paddle import Tensor, in_dynamic_mode
from paddle.jit.marker import force_dynamic
from paddle.jit.sot.utils import no_eval_frame

F = TypeVar("F", bound=Callable[..., Any])


def entry_point(function: F) -> F:
    """Uploads pinned arguments. paddle.jit.to_static breaks its graph at a call, and traces nothing below."""

    def call(*arguments: Any, **named: Any) -> Any:
        return function(*map(_unpinned, arguments), **{name: _unpinned(x) for name, x in named.items()})

    return cast(F, force_dynamic(functools.wraps(function)(no_eval_frame(call))))


def _unpinned(x: Any) -> Any:
    """A DataLoader gives pinned tensors, which Paddle's own operators take to the current GPU."""
    is_pinned = isinstance(x, Tensor) and in_dynamic_mode() and x.place.is_cuda_pinned_place()
    return x.cuda() if is_pinned else x
