"""Attention's line of `tilesieve demo`."""

import torch

from tilesieve.bench._attention.ahead import compile_ahead
from tilesieve.bench._attention.cases import Case
from tilesieve.bench._attention.measure import measure
from tilesieve.bench._results import OURS, Row
from tilesieve.bench._summary import label, milliseconds

_CASES = {
    "cuda": Case("demo", "demo", "causal_document", 32768, heads=16, kv_heads=16, peers=("varlen",)),
    "cpu": Case(
        "demo",
        "demo",
        "causal_document",
        1024,
        heads=8,
        kv_heads=8,
        head_size=64,
        dtype=torch.float32,
        device="cpu",
        peers=("sdpa",),
    ),
}


def _both_passes(row: Row, contender: str) -> str:
    if contender in row["failures"]:
        return f"failed with {row['failures'][contender]}"
    return f"{sum(milliseconds(row, contender, phase) for phase in row['flops']):.1f} ms"


def demo(device: str) -> tuple[str, bool]:
    """The line to print, and whether our results were right."""
    case = _CASES[device]
    compile_ahead([case], flex=False)
    row = measure(case, case.peers)
    (peer,) = case.peers
    line = (
        f"attention over {case.tokens} tokens of packed documents, {row['shape']['dtype']}, "
        f"forward and backward: {_both_passes(row, OURS)}; "
        f"PyTorch ({label(peer)}): {_both_passes(row, peer)}; "
        f"error against float64: {max(row['errors'].values()):.1e}"
    )
    return line, row["correct"]
