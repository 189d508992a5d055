"""Compiles in parallel, into the disk caches, what a run would otherwise wait for one at a time."""

from collections.abc import Sequence
from functools import partial

import torch

from tilesieve.bench._attention.cases import Case, Inputs
from tilesieve.bench._attention.contenders import PEERS
from tilesieve.bench._attention.decode_cases import DecodeCase
from tilesieve.bench._compiler import start_compiler
from tilesieve.bench._machine import compile_kernels
from tilesieve.bench._workers import compiling_ahead, failure_of


def kernel_patterns(case: Case | DecodeCase) -> list[str]:
    """The names of our kernels that a GPU case may launch."""
    if isinstance(case, DecodeCase):
        return [f"decode.bf16.d{case.head_size}.t16x*", "decode_merge.bf16"]
    size, value_size = case.sizes
    head = f"d{size}" if size == value_size else f"d{size}v{value_size}"
    kind = {"full": "dense", "causal": "causal"}.get(case.mask, "intervals")
    if case.dtype == torch.float8_e4m3fn:
        kernels = [f"attention_forward.{dtype}.{head}.{kind}" for dtype in ("fp8", "bf16")]
        passes = ["attention_transpose"]
    else:
        jobs = (
            ["forward", "d[qkv]*"] if case.deterministic or size > 128 or kind == "intervals" else ["forward"]
        )
        kernels = [f"attention_{job}.bf16.{head}.{kind}" for job in jobs]
        passes = ["attention_delta.bf16.q*[0-9]", "attention_parts.bf16"]
        if size <= 128:
            passes.append(f"attention_backward.bf16.{head}.{kind}")
    if kind == "intervals":
        return [*kernels, *passes, "mask_bounds.intervals", "mask_schedule"]
    paired = [f"{kernel}.paired" for kernel in kernels if "forward" in kernel and 64 < size <= 256]
    return [*kernels, *passes, *paired]


def distinct_flex_graphs(cases: Sequence[Case | DecodeCase]) -> list[Case]:
    """One case for each graph: masks that differ only in a tensor's contents compile alike."""
    graphs = {
        (case.pattern().visible.__code__, case.batch, case.tokens, case.heads, case.head_size): case
        for case in cases
        if isinstance(case, Case) and "flex" in case.peers
    }
    return list(graphs.values())


def _run_once(peer: str, case: Case) -> None:
    """Inductor compiles the backward pass, and caches the pair, only once that pass has run."""

    def zeros(size: int) -> torch.Tensor:
        shape = (case.batch, case.heads, case.tokens, size)
        return torch.zeros(shape, dtype=case.dtype, device=case.device).transpose(1, 2)

    # All the workers share the GPU's memory, so one buffer stands for every input of its size.
    buffers = {size: zeros(size) for size in set(case.sizes)}
    key, value = (buffers[size] for size in case.sizes)
    contender = PEERS[peer](case.pattern(), Inputs(key, key, value, value))
    contender.backward(contender.forward())


def compile_ahead(cases: Sequence[Case | DecodeCase], *, flex: bool) -> None:
    """Returns once every worker has exited, so that none can disturb the timing."""
    graphs = distinct_flex_graphs(cases) if flex else []
    with compiling_ahead(partial(_run_once, "flex"), {f"flex in {case.name}": case for case in graphs}):
        compile_kernels({name for case in cases if case.device == "cuda" for name in kernel_patterns(case)})
        if any(case.device == "cuda" for case in graphs):
            # The workers take longer, so do meanwhile what no disk cache keeps.
            failure_of(start_compiler, "cuda")
            for case in cases:
                if isinstance(case, Case) and "cudnn" in case.peers:
                    failure_of(partial(_run_once, "cudnn"), case)  # it builds a plan for each shape
