"""`torch.compile` as a peer."""

from collections.abc import Callable
from typing import Any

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
