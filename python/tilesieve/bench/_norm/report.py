"""What the performance page, and a run, say about the norms."""

from collections.abc import Iterator, Sequence
from itertools import product

from tilesieve.bench import _limits
from tilesieve.bench._chart import Chart, Cluster
from tilesieve.bench._goals import Standing
from tilesieve.bench._results import OURS, Row
from tilesieve.bench._summary import (
    failed_peers,
    is_timed,
    label,
    losses,
    milliseconds,
    ratio_text,
    speedup,
    table,
    verdict,
    worst_errors,
)

TITLE = "Norms"
METHOD = """\
### Norms

A case's name ends in its rows and their width. Bandwidth counts only the tensors of that size which no
kernel could avoid reading or writing:

| Case      | Operator                                              | Forward | Backward |
| --------- | ----------------------------------------------------- | ------- | -------- |
| `rms`     | `rms_norm`                                            | 2       | 3        |
| `add-rms` | `add_rms_norm`, with a gradient for both results      | 4       | 4        |
| `poly`    | `poly_norm`                                           | 2       | 3        |
| `gated`   | `gated_poly_norm`                                     | 3       | 5        |
| `grouped` | `grouped_poly_norm`: 384 experts of log-normal sizes  | 3       | 5        |
| `scored`  | the same, with routing scores and a clamp of 1e6      | 3       | 5        |

GPU cases are in bf16, parameters too, and the CPU's in fp32. The forward pass records for autograd, and
the backward pass is `torch.autograd.grad` for every input and parameter. Copy bandwidth is bytes read plus
bytes written, in a copy of 2 GiB. A row of 131072 is split over a cluster, and has no floor.

`eager` is `F.rms_norm`, after an addition in `add-rms`, and otherwise the plain formula in fp32. `compiled`
is `torch.compile` of the same, in its default mode and for static shapes. Both are told each row's expert,
whereas Tilesieve finds it from the offsets. `liger` runs where `liger-kernel` is installed, on the operators
and widths that it has, with `in_place=False` so that its backward pass can be repeated.

On a GPU a sample is one replay of a CUDA graph, divided by the calls in it. Each call has inputs and
results of its own, and there are enough to move 4 GiB forward, so the L2 cache cannot help. Eager PolyNorm
is the exception: its temporaries take tens of gigabytes, so its graph has one call and is timed alone.

With one row, every operator stands beside `F.rms_norm`. Host time is a wall clock over 100 eager calls and
the wait for the last. The graph has 128 calls, and the L2 cache is flushed before each replay.

The check recomputes every row and every gradient in float64, and compares them with what the graph wrote.
The worst row may err by 2e-2 in bf16 and by 1e-4 in fp32, as may the worst element of a parameter's or
the scores' gradient. A peer may err three times as much."""
COMMANDS = """\
tilesieve bench norm                           # beside eager PyTorch
tilesieve bench norm --peers all               # beside torch.compile too
tilesieve bench norm --cases 'rms*' '*-1x4096'"""

_PHASES = ("forward", "backward")
_PEERS = ("compiled", "eager", "liger")
_PERCENT_OF_COPY = {"forward": (88, 98), "backward": (78, 93)}  # the floor and the goal
_OVER_COMPILED = (0.93, 1.01)  # the goal is to be ahead, as the ratio is printed
_CALL_PHASES = {
    "host_no_grad": "Host, no grad",
    "host_grad": "Host, with grad",
    "host_both": "Host, both passes",
    "forward": "Replay, forward",
    "backward": "Replay, backward",
}


def _timed(rows: Sequence[Row], *groups: str) -> list[Row]:
    return [row for row in rows if row["group"] in groups and is_timed(row, OURS, "backward")]


def _peers(row: Row) -> list[str]:
    return [peer for peer in _PEERS if is_timed(row, peer, "backward")]


def _bytes_a_second(row: Row, contender: str, phase: str) -> float:
    return row["bytes"][phase] / milliseconds(row, contender, phase) * 1e3


def _percent_of_copy(row: Row, contender: str, phase: str) -> float:
    return 100 * _bytes_a_second(row, contender, phase) / row["copy_bandwidth"]


def _target_cells(row: Row, phase: str) -> list[str]:
    judged = row["group"] == "bandwidth"
    percent = round(_percent_of_copy(row, OURS, phase), 1)
    cells = [f"{percent:.1f}%{verdict(percent, *_PERCENT_OF_COPY[phase]) * judged}", "-"]
    if is_timed(row, "compiled", "backward"):
        ratio = round(speedup(row, "compiled", phase), 2)
        cells[1] = f"{ratio:.2f}x{verdict(ratio, *_OVER_COMPILED) * judged}"
    return cells


def _targets(rows: Sequence[Row]) -> list[str]:
    if not rows:
        return []
    lines = [
        [f"`{row['case']}`", *(cell for phase in _PHASES for cell in _target_cells(row, phase))]
        for row in rows
    ]
    forward, backward = ("{}% and the goal {}%".format(*_PERCENT_OF_COPY[phase]) for phase in _PHASES)
    caption = (
        f"A copy moves {rows[0]['copy_bandwidth'] / 1e12:.2f} TB/s. Of that, the forward pass's floor is "
        f"{forward}; the backward\npass's floor is {backward}. Over `torch.compile` the floor is "
        f"{_OVER_COMPILED[0]}x, and the goal is to be ahead:"
    )
    header = ["Case", "Forward, of a copy", "Over compiled", "Backward, of a copy", "Over compiled"]
    return table(caption, header, lines)


def standings(rows: Sequence[Row]) -> Iterator[Standing]:
    """Yield every figure that has a goal."""
    for row, phase in product(_timed(rows, "bandwidth"), _PHASES):
        case, percent = row["case"], _percent_of_copy(row, OURS, phase)
        yield Standing(case, f"{phase}, of a copy's bandwidth", percent, *_PERCENT_OF_COPY[phase], "%", 1)
        if is_timed(row, "compiled", phase):
            yield Standing(
                case, f"{phase}, over torch.compile", speedup(row, "compiled", phase), *_OVER_COMPILED
            )


def _share(row: Row, phase: str) -> str:
    return _limits.share_text(row, phase, row["bytes"][phase])


def _call_text(row: Row, phase: str) -> str:
    names = [name for name in (OURS, "rms_norm") if is_timed(row, name, phase)]
    return " / ".join(f"{1e3 * milliseconds(row, name, phase):.1f}" for name in names) if names else "-"


def _calls(rows: Sequence[Row]) -> list[str]:
    lines = [
        [
            f"`{row['case']}`",
            *(_call_text(row, phase) for phase in _CALL_PHASES),
            " / ".join(_share(row, phase) for phase in _PHASES),
        ]
        for row in rows
    ]
    caption = "Microseconds for a call on one row: Tilesieve's, then those of `F.rms_norm` in turn with it:"
    return table(caption, ["Case", *_CALL_PHASES.values(), f"{_limits.HEADING}, by replay"], lines)


def summary(rows: Sequence[Row]) -> list[str]:
    """Return paragraphs with the headline figures of whichever cases were run."""
    return [*_targets(_timed(rows, "bandwidth", "cluster")), *_calls(_timed(rows, "call"))]


def _losses(rows: Sequence[Row]) -> list[str]:
    return losses((row, peer, phase) for row, phase in product(rows, _PHASES) for peer in _peers(row))


def _time_text(row: Row, contender: str, phase: str) -> str:
    return f"{milliseconds(row, contender, phase):.3f} ({_bytes_a_second(row, contender, phase) / 1e12:.3g})"


def _times(rows: Sequence[Row], phase: str) -> list[str]:
    peers = [peer for peer in _PEERS if any(is_timed(row, peer, "backward") for row in rows)]
    lines = []
    for row in rows:
        lines.append([f"`{row['case']}`", _time_text(row, OURS, phase), _share(row, phase)])
        for peer in peers:
            if is_timed(row, peer, "backward"):
                lines[-1] += [_time_text(row, peer, phase), ratio_text(speedup(row, peer, phase))]
            else:
                lines[-1] += ["-", "-"]
    beside = [cell for peer in peers for cell in (label(peer), "Speed-up")]
    return table(
        f"### {phase.capitalize()} pass", ["Case", "Tilesieve, ms (TB/s)", _limits.HEADING, *beside], lines
    )


def _accuracy(rows: Sequence[Row]) -> list[str]:
    names = sorted({name for row in rows for name in row["errors"]}, key=lambda name: ("_" in name, name))
    return worst_errors("### Worst error against float64", {name: f"`{name}`" for name in names}, rows)


def details(rows: Sequence[Row]) -> list[str]:
    """Return paragraphs with every figure, the bad news first."""
    large = _timed(rows, "bandwidth", "cluster", "cpu")
    times = [paragraph for phase in _PHASES for paragraph in _times(large, phase)]
    return [*_losses(large), *failed_peers(rows), *times, *_accuracy(rows)]


def chart(rows: Sequence[Row]) -> Chart:
    """Draw shares of a copy's bandwidth, for the rows that have peers."""

    def cluster(row: Row, phase: str) -> Cluster:
        bars = {name: _percent_of_copy(row, name, phase) for name in (OURS, *_peers(row))}
        return Cluster(bars, min(speedup(row, peer, phase) for peer in _peers(row)))

    rows = [row for row in _timed(rows, "bandwidth", "cluster") if _peers(row)]
    panels = {
        f"{phase.capitalize()}, % of a copy": [cluster(row, phase) for row in rows] for phase in _PHASES
    }
    description = "Share of a copy's bandwidth that Tilesieve and its peers reach in each case"
    return Chart(description, [row["case"] for row in rows], panels, tick=20)


def line(row: Row) -> str:
    """Return what a run prints for a row."""
    if not is_timed(row, OURS, "backward"):
        return f"{row['case']:22} not timed"
    if row["group"] == "call":
        cells = [f"{phase} {_call_text(row, phase)} µs" for phase in _CALL_PHASES]
    else:
        cells = ["/".join(f"{_bytes_a_second(row, OURS, phase) / 1e12:.3g}" for phase in _PHASES)]
        if "copy_bandwidth" in row:
            cells.append("/".join(f"{_percent_of_copy(row, OURS, phase):.1f}%" for phase in _PHASES))
        for peer in _peers(row):
            cells.append(f"{peer} " + "/".join(f"{speedup(row, peer, phase):.2f}x" for phase in _PHASES))
    return f"{row['case']:22} {'  '.join(cells)}  {max(row['errors'].values()):.1e}"
