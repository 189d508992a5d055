"""The experts' line of `tilesieve demo`."""

from tilesieve.bench._moe.cases import QWEN, SMALL, Case
from tilesieve.bench._moe.measure import measure
from tilesieve.bench._moe.ours import compile_ahead
from tilesieve.bench._moe.report import MODES
from tilesieve.bench._moe.weights import Weights
from tilesieve.bench._results import Row
from tilesieve.bench._summary import label, milliseconds

_CASES = {"cuda": Case(QWEN, 16), "cpu": Case(SMALL, 16)}


def _time(row: Row, contender: str) -> str:
    if contender in row["failures"]:
        return f"{label(contender)} failed with {row['failures'][contender]}"
    return f"{label(contender)} {milliseconds(row, contender, 'layer'):.3g} ms"


def demo(device: str) -> tuple[str, bool]:
    """The line to print, and whether our results were right."""
    case = _CASES[device]
    compile_ahead([case])
    peers = [peer for peer in case.peers if peer in ("bf16", "fp32")]
    row = measure(case, Weights(case.model), peers)
    ours, theirs = (", ".join(_time(row, name) for name in names) for names in (MODES, peers))
    error = max(row["errors"].get(mode, float("inf")) for mode in MODES)
    line = (
        f"experts over {case.tokens} tokens, {case.model.top_k} of {case.model.experts} each, sparse NVFP4: "
        f"{ours}; {theirs}; error against float64: {error:.1e}"
    )
    return line, row["correct"]
