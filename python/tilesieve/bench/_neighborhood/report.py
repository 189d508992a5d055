"""What the performance page, and a run, say about neighborhood attention."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from tilesieve.bench import _limits
from tilesieve.bench._attention.report import accuracy
from tilesieve.bench._chart import Chart, Cluster
from tilesieve.bench._goals import Standing, limits_text
from tilesieve.bench._neighborhood import recorded
from tilesieve.bench._results import OURS, Row
from tilesieve.bench._summary import (
    failed_peers,
    label,
    milliseconds,
    ratio_text,
    table,
    teraflops,
    time_text,
    verdict,
)

TITLE = "Neighborhood attention"
METHOD = f"""\
### Neighborhood attention

| Case                        | Batch, heads, size | Grid     | Window   | Second case     |
| --------------------------- | ------------------ | -------- | -------- | --------------- |
| `1d-32k`                    | 1, 16, 128         | 32768    | 2048     |                 |
| `flux-na`, `flux-gna`       | 1, 24, 128         | 256x256  | 80x80    | stride 16x16    |
| `hunyuan-na`, `hunyuan-gna` | 1, 24, 128         | 30x48x80 | 18x24x24 | stride 16x8x8   |
| `image-17`                  | 8, 16, 128         | 64x64    | 17x17    |                 |
| `nat-7`, `dinat-7`          | 128, 2, 32         | 56x56    | 7x7      | dilation 8      |
| `cpu-13`                    | 1, 8, 32           | 56x56    | 13x13    |                 |

GPU cases are in bf16 and the CPU's in fp32. FLOPs, samples and the check are those of
[attention](#attention).

**NATTEN is not run. Its times were recorded earlier**, on an {recorded.CARD} at 700 W with
{recorded.SOFTWARE}. They are for version {recorded.NATTEN_VERSION}, built for that card: the whole
call on its Hopper back end, with the best of all its tile configurations for each case. Each is the
median of CUDA-event timings from one run, with the L2 cache flushed and the backward pass through
autograd. cuDNN's dense attention was recorded then too. The `card` cases time it again, before and after
the cases above, on attention's `full` mask; a ratio near 1.00x shows that the card is as fast now.

The `joint` cases are `joint_attention` with `hunyuan-na`'s heads and window, on grids that fit no tile,
with 256 text tokens. Q, K and V are slices of one packed tensor. Each takes turns with `hunyuan-na`.

The `warp` cases hold Tilesieve to the `mma.sync` kernels that other GPUs use, on attention's `full` and
`causal` masks. Their peer, `flash`, is `scaled_dot_product_attention` held to its FlashAttention-2 back
end. On the CPU, `sdpa` is that function given the window as a dense bias."""
COMMANDS = """\
tilesieve bench neighborhood                   # beside every peer, and NATTEN's recorded times
tilesieve bench neighborhood --cases 'hunyuan*' 'card*'"""

_PHASES = ("forward", "backward")

# The floor and the goal, forward and then backward.
_LARGE_WINDOW = (1.35, 1.8), (1.6, 2.2)
_STRIDED = (1.0, 1.15), (1.7, 2.2)
_SMALL_WINDOW = (4.0, 9.0), (4.0, 9.0)
_OVER_NATTEN = {
    "1d-32k": _LARGE_WINDOW,
    "flux-na": _LARGE_WINDOW,
    "flux-gna": _STRIDED,
    "hunyuan-na": _LARGE_WINDOW,
    "hunyuan-gna": _STRIDED,
    "image-17": ((2.0, 3.5), (2.0, 2.8)),
    "nat-7": _SMALL_WINDOW,
    "dinat-7": _SMALL_WINDOW,
}
_OVER_PEER = {"flash": (0.85, 1.0), "sdpa": (None, None)}
_JOINT_FLOOR = 0.8


class _Comparison(NamedTuple):
    """One pass of one row, against whatever its group is measured by."""

    other: str
    other_milliseconds: float
    other_teraflops: float
    ratio: float  # of useful TFLOP/s
    floor: float | None = None
    goal: float | None = None


def _subject(row: Row) -> str:
    return "cudnn" if row["group"] == "card" else OURS


def _compare(row: Row, phase: str) -> _Comparison | None:
    """Return nothing if a peer was left out or failed."""

    def against(other: str, time: float, flops: int, *targets: float | None) -> _Comparison:
        rate = flops / time / 1e9
        return _Comparison(other, time, rate, teraflops(row, _subject(row), phase) / rate, *targets)

    case, flops = row["case"], row["flops"][phase]
    if case in recorded.NATTEN:
        targets = _OVER_NATTEN[case][_PHASES.index(phase)]
        return against(label("natten"), recorded.NATTEN[case][phase], flops, *targets)
    if case in recorded.CUDNN and row["timings"]:
        return against("cuDNN, recorded", recorded.CUDNN[case][phase], flops)
    if other := row.get("yardstick"):
        time = other["timings"][phase]["median"]
        return against(f"`{other['case']}`", time, other["flops"][phase], _JOINT_FLOOR)
    for peer, (floor, goal) in _OVER_PEER.items():
        if peer in row["timings"]:
            return against(label(peer), milliseconds(row, peer, phase), flops, floor, goal)
    return None


def _targets(rows: Sequence[Row]) -> list[str]:
    lines = []
    for row in rows:
        comparisons = [each for phase in _PHASES if (each := _compare(row, phase))]
        if comparisons and row["group"] != "card":
            lines.append([f"`{row['case']}`", comparisons[0].other])
            for each in comparisons:
                targets = limits_text(each.floor, each.goal)
                lines[-1] += [
                    f"{each.ratio:.2f}x{verdict(round(each.ratio, 2), each.floor, each.goal)}",
                    targets,
                ]
    header = ["Case", "Against", "Forward", "Floor / goal", "Backward", "Floor / goal"]
    caption = (
        "Tilesieve's useful TFLOP/s over the other's, beside the least that it should reach and its goal.\n"
        f"NATTEN {recorded.NATTEN_VERSION}'s times are from an earlier run on an {recorded.CARD}:"
    )
    return table(caption, header, lines)


def standings(rows: Sequence[Row]) -> Iterator[Standing]:
    """Yield every figure that has a goal."""
    for row, phase in product(rows, _PHASES):
        if (each := _compare(row, phase)) and each.floor and each.goal:
            yield Standing(row["case"], f"{phase}, over {each.other}", each.ratio, each.floor, each.goal)


def _card(rows: Sequence[Row]) -> list[str]:
    lines = []
    for row, phase in product(rows, _PHASES):
        if row["group"] == "card" and (each := _compare(row, phase)):
            now, then = milliseconds(row, "cudnn", phase), each.other_milliseconds
            lines.append([f"`{row['case']}`", phase, f"{now:.2f}", f"{then:.2f}", f"{each.ratio:.2f}x"])
    header = ["Case", "Pass", "Now, ms", "Recorded, ms", "Speed now"]
    return table("Dense cuDNN in this run, and when NATTEN was recorded:", header, lines)


def summary(rows: Sequence[Row]) -> list[str]:
    """Return paragraphs with the headline figures of whichever cases were run."""
    return [*_targets(rows), *_card(rows), *_scratch(rows)]


def _scratch(rows: Sequence[Row]) -> list[str]:
    lines = []
    for row in rows:
        if row["group"] in ("recorded", "joint") and (memory := row["memory"]):
            one_tensor = (memory["peak"] - memory["scratch"]) / 4  # of Q, K, V and the output
            lines.append(
                [f"`{row['case']}`", str(memory["scratch"]), f"{memory['scratch'] / one_tensor:.1%}"]
            )
    caption = "The forward pass's scratch, which is all but the inputs and the output; it includes the LSE:"
    return table(caption, ["Case", "Bytes", "Of the size of Q"], lines)


def _times(rows: Sequence[Row], phase: str) -> list[str]:
    lines = []
    for row in rows:
        beside = ["", "", ""]
        if each := _compare(row, phase):
            time = f"{each.other_milliseconds:.3f} ({each.other_teraflops:.3g})"
            beside = [each.other, time, ratio_text(each.ratio)]
        share = _limits.share_text(row, phase, _limits.attention_bytes(row["shape"], phase))
        lines.append([f"`{row['case']}`", time_text(row, OURS, phase), share, *beside])
    header = [
        "Case",
        "Tilesieve, ms (TFLOP/s)",
        _limits.HEADING,
        "Against",
        "Its ms (TFLOP/s)",
        "Ratio of TFLOP/s",
    ]
    return table(f"### {phase.capitalize()} pass", header, lines)


def details(rows: Sequence[Row]) -> list[str]:
    """Return paragraphs with every figure, the bad news first."""
    ours = [row for row in rows if OURS in row["timings"]]
    return [*failed_peers(rows), *_times(ours, "forward"), *_times(ours, "backward"), *accuracy(ours)]


def chart(rows: Sequence[Row]) -> Chart:
    """Draw the throughput of the rows that NATTEN was recorded on."""

    def cluster(row: Row, phase: str) -> Cluster:
        ours, natten = (
            teraflops(row, OURS, phase),
            row["flops"][phase] / recorded.NATTEN[row["case"]][phase] / 1e9,
        )
        return Cluster({OURS: ours, "natten": natten}, ours / natten)

    rows = [row for row in rows if row["case"] in recorded.NATTEN]
    panels = {f"{phase.capitalize()}, TFLOP/s": [cluster(row, phase) for row in rows] for phase in _PHASES}
    description = "Useful TFLOP/s of Tilesieve, and of NATTEN as recorded"
    return Chart(description, [row["case"] for row in rows], panels, tick=100)


def line(row: Row) -> str:
    """Return what a run prints for a row."""
    if _subject(row) not in row["timings"]:
        return f"{row['case']:18} not timed"
    cells, against = [f"{row['case']:18}"], ""
    for phase in _PHASES:
        ratio = ""
        if each := _compare(row, phase):
            ratio, against = f"{each.ratio:.2f}x", f"against {each.other}"
        cells.append(f"{time_text(row, _subject(row), phase):>16} {ratio:7}")
    error = f"{max(row['errors'].values()):.1e}" if row["errors"] else ""
    return " ".join([*cells, f"{error:8}", against]).rstrip()
