"""What the performance page, and a run, say about the experts."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from statistics import geometric_mean
from typing import NamedTuple

from tilesieve.bench import _limits
from tilesieve.bench._chart import Chart, Cluster
from tilesieve.bench._goals import Standing
from tilesieve.bench._results import Row
from tilesieve.bench._summary import (
    MIB,
    failed_peers,
    is_loss,
    is_timed,
    label,
    milliseconds,
    ratio_text,
    speedup,
    table,
    teraflops,
)

TITLE = "Experts"
METHOD = """\
### Experts

A case's name ends in its number of tokens.

| Model          | Experts | Routes a token | Hidden | Inner |
| -------------- | ------- | -------------- | ------ | ----- |
| `qwen3-30b`    | 128     | 8              | 2048   | 768   |
| `kimi-ep8`     | 48      | 1              | 7168   | 2048  |
| `mixtral-8x7b` | 8       | 2              | 4096   | 14336 |
| `cpu`          | 16      | 4              | 1024   | 512   |

`kimi-ep8` is one rank of eight. A token goes to the experts with the largest of its normal logits;
`skewed` adds a normal bias to each expert's. Each projection is one normal matrix, pruned and
quantised, whose rows every expert has in an order of its own. The peers get the same weights, densely.

W4A4 quantises the activations and W4A16 leaves them in bf16. The *whole layer* is `SparseExperts`,
from tokens and routes to tokens. **Tilesieve's two GEMMs include the activation** and, for W4A4, its
quantisation; the peers' do not. At one token they are the whole layer.
Weight bytes count the active experts at 2.75 bits a weight, and FLOPs
count the pruned weights too. Copy bandwidth is bytes read plus bytes written, in a copy of 2 GiB.

| Peer   | What runs                                                                                     |
| ------ | --------------------------------------------------------------------------------------------- |
| `bf16` | `torch._grouped_mm`. Its layer adds a sort, a gather, SwiGLU and a combine by `embedding_bag` |
| `fp8`  | `torch._scaled_grouped_mm`: row-wise scales, fast accumulation, groups padded to 16 rows      |
| `fp32` | the `bf16` layer in float32, on the CPU                                                       |
| `warp` | Tilesieve, held to the `mma.sp` kernel that other GPUs use                                    |

The peer's layer is not compiled, so its SwiGLU takes two kernels. Its two GEMMs are the least that any
layer built on them could take. The FP8 peer's operands are quantised beforehand.

On a GPU a sample is one replay of a CUDA graph, divided by the calls in it. Those cycle through copies
of the layer, so that more than twice the L2 cache of other weights is read between two uses of one.
As far as 6 GB for each format allow, no copy is used twice within 16 times the cache.
On the CPU a sample is one call, and the caches are not cleared. W4A4 mostly follows a peer there,
whose OpenMP threads still spin on the cores; that, and not its quantising, is why it trails W4A16.

The check recomputes 256 tokens in float64, rounding and quantising where the layer does, and compares
them with what the graph wrote. The worst row may err by 2e-2; by 0.1 in W4A4, where one rounding can
change a code; and by 0.15 in FP8, whose reference is not quantised."""
COMMANDS = """\
tilesieve bench moe                            # beside every peer
tilesieve bench moe --cases 'kimi*' '*-8192' --peers bf16"""

MODES = ("w4a4", "w4a16")
BITS_PER_WEIGHT = 2.75
_PEERS = ("bf16", "fp8", "fp32")
_PHASES = {"layer": "Whole layer", "products": "Two GEMMs"}


def _on(device: str, rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row["shape"]["device"] == device]


def _peers(row: Row, phase: str) -> list[str]:
    return [peer for peer in _PEERS if is_timed(row, peer, phase)]


def _microseconds(row: Row, contender: str, phase: str = "layer") -> float:
    return 1e3 * milliseconds(row, contender, phase)


def _time_text(row: Row, contender: str, phase: str) -> str:
    return f"{_microseconds(row, contender, phase):.1f}" if is_timed(row, contender, phase) else "-"


def _weight_bytes(row: Row) -> float:
    experts, hidden, inner = (int(row["shape"][key]) for key in ("active_experts", "hidden", "inner"))
    return experts * 3 * hidden * inner * BITS_PER_WEIGHT / 8


def _percent_of_copy(row: Row, mode: str) -> float:
    return 100 * _weight_bytes(row) / row["copy_bandwidth"] / (milliseconds(row, mode, "products") / 1e3)


def _layer_over_products(row: Row, mode: str) -> float:
    return milliseconds(row, "bf16", "products") / milliseconds(row, mode, "layer")


class _Target(NamedTuple):
    title: str
    tokens: tuple[int, ...]
    figure: Callable[[Row, str], float]
    unit: str
    digits: int
    floor: float
    goal: float
    needs_peer: bool = False
    models: tuple[str, ...] = ("qwen3-30b", "kimi-ep8", "mixtral-8x7b")


def _over_bf16(phase: str) -> Callable[[Row, str], float]:
    return lambda row, mode: speedup(row, "bf16", phase, mode)


# fmt: off
_TARGETS = (
    _Target("16 and 128 tokens: weights read by the GEMMs, of copy bandwidth",
            (16, 128), _percent_of_copy, "%", 0, 65, 90),
    _Target("16 and 128 tokens: whole layer over the bf16 GEMMs",
            (16, 128), _layer_over_products, "x", 2, 3.5, 5.5, needs_peer=True),
    _Target("1 token: whole layer, Qwen and Kimi",
            (1,), _microseconds, " µs", 1, 35, 15, models=("qwen3-30b", "kimi-ep8")),
    _Target("1 token: whole layer, Mixtral",
            (1,), _microseconds, " µs", 1, 70, 50, models=("mixtral-8x7b",)),
    _Target("8192 tokens: GEMMs over the bf16 GEMMs",
            (8192,), _over_bf16("products"), "x", 2, 1.4, 2.2, needs_peer=True),
    _Target("8192 tokens: whole layer over the bf16 layer",
            (8192,), _over_bf16("layer"), "x", 2, 1.4, 2.2, needs_peer=True),
)
# fmt: on


def _figures(rows: Sequence[Row], target: _Target, mode: str) -> dict[str, float]:
    return {
        row["case"]: target.figure(row, mode)
        for row in rows
        if row["group"] in target.models and row["shape"]["tokens"] in target.tokens
        if mode in row["timings"] and ("bf16" in row["timings"] or not target.needs_peer)
    }


def standings(rows: Sequence[Row]) -> Iterator[Standing]:
    """Yield every figure that has a goal."""
    for target, mode in product(_TARGETS, MODES):
        measure = f"{label(mode)}, {target.title.partition(': ')[2]}"
        for case, figure in _figures(rows, target, mode).items():
            yield Standing(case, measure, figure, target.floor, target.goal, target.unit, target.digits)


def _target_cells(rows: Sequence[Row], target: _Target, mode: str) -> list[str]:
    """Return nothing if none of the target's cases was timed."""
    if not (figures := _figures(rows, target, mode)):
        return []
    better = target.goal - target.floor  # negative for a time
    worst = min(figures, key=lambda case: figures[case] * better)
    missed = " (misses the floor)" if (figures[worst] - target.floor) * better < 0 else ""
    values = (target.floor, target.goal, geometric_mean(figures.values()), figures[worst])
    *texts, worst_text = (f"{value:.{target.digits}f}{target.unit}" for value in values)
    return [target.title, label(mode), *texts, worst_text + missed, f"`{worst}`"]


def summary(rows: Sequence[Row]) -> list[str]:
    """Return paragraphs with the headline figures of whichever cases were run."""
    rows = _on("cuda", rows)
    if not rows:
        return []
    lines = [cells for target in _TARGETS for mode in MODES if (cells := _target_cells(rows, target, mode))]
    header = ["Measure", "Mode", "Floor", "Goal", "Mean", "Worst", "Worst case"]
    caption = (
        "The least that Tilesieve should reach and its goal, beside the geometric mean and the worst case:"
    )
    return [f"A copy moves {rows[0]['copy_bandwidth'] / 1e12:.2f} TB/s.", *table(caption, header, lines)]


def _losses(rows: Sequence[Row]) -> list[str]:
    lines = [
        [f"`{row['case']}`", label(mode), title, label(peer), f"{ratio:.2f}x"]
        for row, mode, (phase, title) in product(rows, MODES, _PHASES.items())
        for peer in _peers(row, phase)
        if is_loss(ratio := speedup(row, peer, phase, mode))
    ]
    return table("### Where Tilesieve is slower", ["Case", "Mode", "Part", "Peer", "Speed-up"], lines)


def _times(
    title: str, rows: Sequence[Row], phase: str, extras: dict[str, Callable[[Row, str], str]]
) -> list[str]:
    peers = list(dict.fromkeys(peer for row in rows for peer in _peers(row, phase)))
    lines = []
    for row, mode in product(rows, MODES):
        cells = [f"`{row['case']}`", label(mode), _time_text(row, mode, phase)]
        for peer in peers:
            ratio = ratio_text(speedup(row, peer, phase, mode)) if is_timed(row, peer, phase) else "-"
            cells += [_time_text(row, peer, phase), ratio]
        lines.append([*cells, *(extra(row, mode) for extra in extras.values())])
    beside = [cell for peer in peers for cell in (f"{label(peer)}, µs", "Speed-up")]
    return table(f"### {title}", ["Case", "Mode", "Tilesieve, µs", *beside, *extras], lines)


def _share(phase: str, row: Row, mode: str) -> str:
    in_and_out = 4 * int(row["shape"]["tokens"]) * int(row["shape"]["hidden"])  # two rows of bf16
    return _limits.share_text(row, phase, _weight_bytes(row) + in_and_out, mode, sparse=True)


_LAYER_COLUMNS: dict[str, Callable[[Row, str], str]] = {
    "Over the bf16 GEMMs": lambda row, mode: (
        f"{_layer_over_products(row, mode):.2f}x" if "bf16" in row["timings"] else "-"
    ),
    "Warp-level, µs": lambda row, mode: _time_text(row, f"{mode}-warp", "layer"),
    _limits.HEADING: partial(_share, "layer"),
}
_PRODUCT_COLUMNS: dict[str, Callable[[Row, str], str]] = {
    "TFLOP/s": lambda row, mode: f"{teraflops(row, mode, 'products'):.0f}",
    "Of copy bandwidth": lambda row, mode: f"{_percent_of_copy(row, mode):.0f}%",
    "Warp-level, µs": lambda row, mode: _time_text(row, f"{mode}-warp", "products"),
    _limits.HEADING: partial(_share, "products"),
}


def _memory(rows: Sequence[Row]) -> list[str]:
    lines = []
    for row in rows:
        if memory := row["memory"]:
            routing = (str(row["shape"][key]) for key in ("active_experts", "busiest_expert"))
            sizes = (_weight_bytes(row), memory["peak"], memory["scratch"])
            lines.append([f"`{row['case']}`", *routing, *(f"{size / MIB:.1f}" for size in sizes)])
    header = [
        "Case",
        "Active experts",
        "Busiest one's tokens",
        "Their weights, MiB",
        "Peak, MiB",
        "Scratch, MiB",
    ]
    title = (
        "### Routing and memory\n\n"
        "The peak is that of a call in the mode that needs more. Scratch is all but the weights, the\n"
        "inputs and the output:"
    )
    return table(title, header, lines)


def _accuracy(rows: Sequence[Row]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row["timings"])
    lines = [[label(name), f"{max(row['errors'].get(name, 0) for row in rows):.1e}"] for name in names]
    return table("### Worst row's error against float64", ["Contender", "Error"], lines)


def details(rows: Sequence[Row]) -> list[str]:
    """Return paragraphs with every figure, the bad news first."""
    on_gpu = _on("cuda", rows)
    return [
        *_losses(rows),
        *failed_peers(rows),
        *_times(_PHASES["layer"], on_gpu, "layer", _LAYER_COLUMNS),
        *_times(_PHASES["products"], on_gpu, "products", _PRODUCT_COLUMNS),
        *_times("Whole layer on the CPU", _on("cpu", rows), "layer", {}),
        *_memory(on_gpu),
        *_accuracy(rows),
    ]


def chart(rows: Sequence[Row]) -> Chart:
    """Draw speed-ups over bf16, since the cases' throughputs span three orders of magnitude."""

    def cluster(row: Row, phase: str) -> Cluster:
        bars = {
            name: speedup(row, "bf16", phase, name) for name in (*MODES, "fp8") if is_timed(row, name, phase)
        }
        return Cluster(
            bars, min(speedup(row, peer, phase, mode) for peer in _peers(row, phase) for mode in MODES)
        )

    rows = [row for row in rows if "bf16" in row["timings"]]
    panels = {
        f"{title}, over PyTorch bf16": [cluster(row, phase) for row in rows]
        for phase, title in _PHASES.items()
    }
    description = "Speed-ups over PyTorch bf16, and that of the slower mode over the best peer"
    return Chart(description, [row["case"] for row in rows], panels, tick=1)


def line(row: Row) -> str:
    """Return what a run prints for a row."""
    cells = [
        f"{name} {'/'.join(_time_text(row, name, phase) for phase in _PHASES)}".removesuffix("/-")
        for name in row["timings"]
    ]
    return f"{row['case']:22} {'  '.join(cells)}"
