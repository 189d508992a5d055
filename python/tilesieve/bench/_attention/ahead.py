"""Compiles in parallel, into the disk caches, what a run would otherwise wait for one at a time."""

from collections.abc import Sequence

import torch

from tilesieve.bench._attention.cases import Case, Inputs
from tilesieve.bench._attention.contenders import PEERS
from tilesieve.bench._machine import compile_kernels
from tilesieve.bench._workers import compiling_ahead


def kernel_patterns(case: Case) -> list[str]:
    """The names of our kernels that a GPU case launches."""
    variant = f"bf16.d{case.head_size}"
    delta = f"attention_delta.{variant}.*"
    if kind := {"full": "dense", "causal": "causal"}.get(case.mask):
        paired = [f"attention_forward.{variant}.{kind}.paired"] if case.head_size == 128 else []
        return [f"attention_*.{variant}.{kind}", *paired, delta]
    return [f"attention_*.{variant}.intervals", delta, "mask_bounds.intervals", "mask_schedule"]


def distinct_flex_graphs(cases: Sequence[Case]) -> list[Case]:
    """One case for each graph: masks that differ only in a tensor's contents compile alike."""
    graphs = {
        (case.pattern().visible.__code__, case.batch, case.tokens): case
        for case in cases
        if "flex" in case.peers
    }
    return list(graphs.values())


def _run_flex_once(case: Case) -> None:
    """Inductor compiles the backward pass, and caches the pair, only once that pass has run."""
    # All the workers share the GPU's memory, so one buffer stands for every input.
    shape = (case.batch, case.heads, case.tokens, case.head_size)
    zeros = torch.zeros(shape, dtype=case.dtype, device=case.device).transpose(1, 2)
    flex = PEERS["flex"](case.pattern(), Inputs(zeros, zeros, zeros, zeros))
    flex.backward(flex.forward())


def compile_ahead(cases: Sequence[Case], *, flex: bool) -> None:
    """Returns once every worker has exited, so that none can disturb the timing."""
    graphs = distinct_flex_graphs(cases) if flex else []
    with compiling_ahead(_run_flex_once, {f"flex in {case.name}": case for case in graphs}):
        compile_kernels({name for case in cases if case.device == "cuda" for name in kernel_patterns(case)})
