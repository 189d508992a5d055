"""`torch.compile` as a peer."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, NoReturn

import torch


def compile_static(function: Callable[..., Any], backend: Any = "inductor") -> Callable[..., Any]:
    """Return a function that compiles, in the default mode, for each shape that it meets."""
    # Importing the compiler takes seconds, which a run without compiled peers need not pay.
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    # Every case is a recompilation. Past the limit, `fullgraph` makes dynamo raise where it would
    # otherwise run the unfused code in silence.
    torch.compiler.config.recompile_limit = 64
    # A backward pass that overwrites what the forward pass saved cannot be repeated.
    autograd_config.donated_buffer = False
    # Inductor's own pool of processes would be starting up while we time.
    inductor_config.compile_threads = 1
    # A process that compiles ahead shares the GPU, so the block sizes that it picks are noise.
    inductor_config.autotune_local_cache = False
    return torch.compile(function, fullgraph=True, dynamic=False, backend=backend)


def compile_both_passes(function: Callable[..., Any], backend: Any = "inductor") -> Callable[..., Any]:
    """The same, but the first call compiles the backward pass too."""
    from torch._functorch import config

    compiled = compile_static(function, backend)

    def call(*arguments: object) -> Any:
        # Otherwise nothing reaches the disk cache until the backward pass has run.
        with config.patch(force_non_lazy_backward_lowering=True):
            return compiled(*arguments)

    return call


class _NotToBeRunError(Exception):
    pass


def _refuse(*_: object) -> NoReturn:
    raise _NotToBeRunError


def compile_only(graph: torch.fx.GraphModule, examples: list[torch.Tensor]) -> Callable[..., NoReturn]:
    """A back end that only fills the disk cache: a first run tunes kernels, which needs the GPU."""
    from torch._inductor.compile_fx import compile_fx

    compile_fx(graph, examples)
    return _refuse


def stopping_once_compiled() -> AbstractContextManager[None]:
    """The block ends at the first call of a function whose back end is `compile_only`."""
    return suppress(_NotToBeRunError)


def start_compiler(device: str) -> None:
    """The compiler takes seconds to start, even if all that it is asked for is in its cache."""
    x = torch.ones(8, 8, dtype=torch.bfloat16, device=device, requires_grad=True)
    compile_both_passes(lambda x: (x @ x).sin())(x).sum().backward()
