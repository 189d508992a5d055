"""Check and time one case of decoding."""

import math

import torch
from torch import Tensor

import tilesieve
from tilesieve.bench._attention.check import TOLERANCES
from tilesieve.bench._attention.decode_cases import DecodeCase, Step
from tilesieve.bench._measure import copy_bandwidth, worst_row_error
from tilesieve.bench._replay import Replay
from tilesieve.bench._results import OURS, Row
from tilesieve.bench._timing import time_in_turn

_SAMPLE_BYTES = 2**32  # moved by one replay and by one copy, so that starting weighs alike


def _decode(step: Step) -> tuple[Tensor, Tensor]:
    q, k, v, lengths, page_table = step
    return tilesieve.decode_attention(q, k, v, lengths=lengths, page_table=page_table, return_lse=True)


def _in_use(cache: Tensor, page_table: Tensor | None, sequence: int, length: int) -> Tensor:
    """Return [kv heads, length, size] in float64."""
    if page_table is None:
        tokens = cache[sequence]
    else:
        tokens = cache[page_table[sequence, : math.ceil(length / cache.shape[1])].long()].flatten(0, 1)
    return tokens[:length].transpose(0, 1).double()


def _errors(step: Step, out: Tensor, lse: Tensor) -> dict[str, float]:
    """Each sequence is judged alone: a short one's output is far larger than a long one's."""
    out_errors, lse_errors = [], []
    for sequence, length in enumerate(step.lengths.tolist()):
        k, v = (_in_use(cache, step.page_table, sequence, length) for cache in (step.k, step.v))
        kv_heads, _, size = k.shape
        scores = step.q[sequence].double().view(kv_heads, -1, size) @ k.mT * size**-0.5
        out_errors.append(worst_row_error(out[sequence, 0], (scores.softmax(-1) @ v).flatten(0, 1)))
        denominators = (lse[sequence] - scores.logsumexp(-1).view(-1, 1)).exp()
        lse_errors.append(worst_row_error(denominators, torch.ones_like(denominators)))
    return {"out": max(out_errors), "lse": max(lse_errors)}


def measure_decoding(case: DecodeCase) -> Row:
    """Time a graph in which every call has a cache of its own, as the layers of a model have."""
    on_gpu = case.device == "cuda"
    steps = case.steps(math.ceil(_SAMPLE_BYTES / case.bytes_in_use()) if on_gpu else 1)
    replay = Replay(_decode, steps)
    errors = _errors(steps[-1], *replay.out)
    # The caches clear L2 themselves, and a flush's dirty lines would be written back in their time.
    timing = time_in_turn({OURS: replay.run}, case.device, flush=False, milliseconds_each=40)[OURS]
    row = Row(
        case=case.name,
        group="paged" if case.page_size else "decode",
        shape=case.shape(),
        flops={},
        bytes={"forward": case.bytes_in_use()},
        timings={OURS: {"forward": replay.per_call(timing)}},
        failures={},
        errors=errors,
        correct=max(errors.values()) <= TOLERANCES[case.dtype],
    )
    if on_gpu:
        row["copy_bandwidth"] = copy_bandwidth(_SAMPLE_BYTES // 2)
    return row
