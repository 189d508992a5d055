"""The groups of attention's cases that have a floor and a goal, and how each case stands against them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from statistics import geometric_mean
from typing import NamedTuple

from tilesieve.bench._goals import Standing, limits_text
from tilesieve.bench._results import OURS, Row
from tilesieve.bench._summary import is_timed, label, milliseconds, speedup, table, teraflops, verdict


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
    "gqa": _Target("over `causal_document-32k`", over_yardstick, dict.fromkeys(_BOTH, (0.9, 1))),
    "deterministic": _Target("over our default", over_yardstick, {"backward": (0.75, 0.9)}),
    "fp8": _Target("over our bf16", over_yardstick, {"forward": (1.3, 1.7)}),
    "decode": _Target("of a copy's bandwidth", _percent_of_copy, {"forward": (80, 95)}, "%", 1),
    "paged": _Target("of a copy's bandwidth", _percent_of_copy, {"forward": (70, 90)}, "%", 1),
}
# The floor and the goal of each case's speed-up in either pass, by group and peer.
_OVER_PEER = {
    ("dense", "cudnn"): (0.95, 1.1),
    ("sparse", "flex"): (1.25, 1.5),
    ("sparse", "varlen"): (1, 1.5),
    ("d64", "cudnn"): (0.9, 1.05),
    ("cpu", "sdpa"): (1, 1),
}
SPARSE_MEAN = {"forward": (1.4, 1.7), "backward": (1.4, 1.6)}  # over FlexAttention


def limits_over(group: str, peer: str) -> str:
    """Give the floor and the goal that each case of a group has against a peer."""
    return limits_text(*_OVER_PEER.get((group, peer), ()))


def standings(rows: Sequence[Row]) -> Iterator[Standing]:
    """Yield every figure that has a goal."""
    for ((group, peer), limits), phase in product(_OVER_PEER.items(), _BOTH):
        timed = (row for row in rows if row["group"] == group and is_timed(row, peer, phase))
        ratios = {row["case"]: speedup(row, peer, phase) for row in timed}
        measure = f"{phase}, over {label(peer)}"
        yield from (Standing(case, measure, ratio, *limits) for case, ratio in ratios.items())
        if ratios and (group, peer) == ("sparse", "flex"):
            yield Standing(
                "sparse",
                f"{measure}, mean of the group",
                geometric_mean(ratios.values()),
                *SPARSE_MEAN[phase],
            )
    for row in (row for row in rows if row["group"] in _TARGETS):
        target = _TARGETS[row["group"]]
        for phase, bounds in target.limits.items():
            if bounds and (figure := target.figure(row, phase)) is not None:
                measure = f"{phase}, {target.meaning}"
                yield Standing(row["case"], measure, figure, *bounds, target.unit, target.digits)


def targets(rows: Sequence[Row]) -> list[str]:
    """Return a table with a line for each pass that is judged."""
    lines = [
        [f"`{row['case']}`", phase, target.meaning, target.text(row, phase), *target.limit_cells(phase)]
        for group, target in _TARGETS.items()
        for row in rows
        if row["group"] == group
        for phase in target.limits
    ]
    caption = "Other heads, deterministic gradients, FP8 and decoding, against their floors and goals:"
    return table(caption, ["Case", "Pass", "Measure", "Result", "Floor", "Goal"], lines)
