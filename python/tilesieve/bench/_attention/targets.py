"""The groups of attention's cases that have a floor and a goal, and how each case stands against them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from tilesieve.bench._results import OURS, Row
from tilesieve.bench._summary import is_timed, milliseconds, speedup, table, teraflops, verdict


def terabytes_a_second(row: Row, phase: str) -> float:
    """Count the keys and values in use."""
    return row["bytes"][phase] / milliseconds(row, OURS, phase) / 1e9


def over_yardstick(row: Row, phase: str) -> float | None:
    """Return the row's TFLOP/s over those of the case that took turns with it."""
    if not (other := row.get("yardstick")):
        return None
    return teraflops(row, OURS, phase) * 1e9 * other["timings"][phase]["median"] / other["flops"][phase]


def _over(peer: str, row: Row, phase: str) -> float | None:
    return speedup(row, peer, phase) if is_timed(row, peer, phase) else None


def _teraflops(row: Row, phase: str) -> float:
    return teraflops(row, OURS, phase)


def _percent_of_copy(row: Row, phase: str) -> float | None:
    return 1e14 * terabytes_a_second(row, phase) / row["copy_bandwidth"] if "copy_bandwidth" in row else None


class _Target(NamedTuple):
    meaning: str
    figure: Callable[[Row, str], float | None]
    limits: Mapping[str, tuple[float, float] | None]  # the floor and the goal, by phase
    unit: str = "x"
    digits: int = 2

    def text(self, row: Row, phase: str) -> str:
        if (figure := self.figure(row, phase)) is None:
            return "not measured"
        judged = verdict(round(figure, self.digits), *(self.limits[phase] or (None, None)))
        return f"{figure:.{self.digits}f}{self.unit}{judged}"

    def limit_cells(self, phase: str) -> list[str]:
        return [f"{limit:g}{self.unit}" for limit in self.limits[phase] or ()] or ["-", "-"]


_BOTH = ("forward", "backward")
_TARGETS = {
    "d256": _Target("over FlexAttention", partial(_over, "flex"), dict.fromkeys(_BOTH, (1.4, 2))),
    "d192v128": _Target("over cuDNN", partial(_over, "cudnn"), dict.fromkeys(_BOTH, (0.9, 1.1))),
    "d512": _Target("TFLOP/s", _teraflops, {"forward": (400, 550), "backward": (200, 300)}, "", 0),
    "d576v512": _Target("TFLOP/s", _teraflops, dict.fromkeys(_BOTH), "", 0),
    "deterministic": _Target("over our default", over_yardstick, {"backward": (0.75, 0.9)}),
    "fp8": _Target("over our bf16", over_yardstick, {"forward": (1.3, 1.7)}),
    "decode": _Target("of a copy's bandwidth", _percent_of_copy, {"forward": (80, 95)}, "%", 1),
    "paged": _Target("of a copy's bandwidth", _percent_of_copy, {"forward": (70, 90)}, "%", 1),
}


def targets(rows: Sequence[Row]) -> list[str]:
    """Return a table with a line for each pass that is judged."""
    lines = [
        [f"`{row['case']}`", phase, target.meaning, target.text(row, phase), *target.limit_cells(phase)]
        for group, target in _TARGETS.items()
        for row in rows
        if row["group"] == group
        for phase in target.limits
    ]
    caption = "Other head sizes, deterministic gradients, FP8 and decoding, against their floors and goals:"
    return table(caption, ["Case", "Pass", "Measure", "Result", "Floor", "Goal"], lines)
