"""The context-parallel part of the performance page."""

from collections.abc import Iterator, Sequence

from tilesieve.bench import _limits
from tilesieve.bench._chart import Chart
from tilesieve.bench._goals import Standing
from tilesieve.bench._parallel.heads import HEAD_SIZE, HEADS_PER_KV_HEAD
from tilesieve.bench._results import OURS, Row
from tilesieve.bench._summary import milliseconds, table, teraflops, verdict

TITLE = "Context parallelism, simulated"
METHOD = """\
### Context parallelism

- One GPU runs each rank's share in turn: its forward and backward pass, with the packing of what it
  sends and the joining of its results, on as many multiprocessors as it would have beside NCCL.
  Transfers take no time, and ranks never wait for each other. Each time is a median of at least 2 samples,
  and of at least 6 for the balanced split at 8 ranks. Under `full` all ranks have equal work, so that row
  shows the noise.
- The masks are attention's, in bf16 with heads of 128, four to a KV head. The forward pass under the
  balanced split is checked against float64.
- All splits use the same code, which fetches only visible keys. Bytes are those of K and V in a forward
  pass, over all ranks; the backward pass sends up to twice as many.
- At 8 ranks the floor is a slowest rank of 1.05 times the mean, and the goal 1.01."""
COMMANDS = "tilesieve bench parallel                       # simulated on one GPU"

_SPLITS = {OURS: "Balanced", "contiguous": "Contiguous", "zigzag": "Zigzag"}
_FLOOR, _GOAL = 1.05, 1.01


def _slowest_over_mean(row: Row, split: str) -> float:
    return milliseconds(row, split, "slowest") / milliseconds(row, split, "mean")


def standings(rows: Sequence[Row]) -> Iterator[Standing]:
    for row in (row for row in rows if row["group"] == "judged"):
        ratio = _slowest_over_mean(row, OURS)
        yield Standing(row["case"], "slowest rank over the mean", ratio, _FLOOR, _GOAL, digits=3)


def _share(row: Row) -> str:
    """That of the mean rank, over both passes."""
    shape = row["shape"]
    kv_heads = int(shape["heads"]) // HEADS_PER_KV_HEAD
    whole = {**shape, "batch": 1, "head_size": HEAD_SIZE, "kv_heads": kv_heads, "dtype": "bfloat16"}
    moved = sum(_limits.attention_bytes(whole, phase) for phase in ("forward", "backward"))
    return _limits.share_text(row, "mean", moved / int(shape["ranks"]))


def _imbalance(row: Row, split: str) -> str:
    ratio = round(_slowest_over_mean(row, split), 3)
    judged = split == OURS and row["group"] == "judged"
    return f"{ratio:.3f}{verdict(-ratio, -_FLOOR, -_GOAL) if judged else ''}"


def _sent(row: Row, split: str) -> str:
    return f"{row['bytes'][split] / row['bytes']['all_gather']:.1%}"


def summary(rows: Sequence[Row]) -> list[str]:
    lines = [
        [f"`{row['case']}`", str(row["shape"]["chunk"]), *(_imbalance(row, each) for each in _SPLITS)]
        for row in rows
    ]
    caption = "The slowest rank's time over the mean. A case names its mask, ranks and tokens:"
    return table(caption, ["Case", "Chunk", *_SPLITS.values()], lines)


def details(rows: Sequence[Row]) -> list[str]:
    times = [
        [
            f"`{row['case']}`",
            str(row["shape"]["heads"]),
            *(f"{milliseconds(row, split, 'slowest'):.2f}" for split in _SPLITS),
            f"{teraflops(row, OURS, 'mean'):.3g}",
            _share(row),
        ]
        for row in rows
    ]
    sent = [
        [
            f"`{row['case']}`",
            f"{row['bytes']['all_gather'] / 2**20:.0f}",
            *(_sent(row, split) for split in _SPLITS),
        ]
        for row in rows
    ]
    return [
        *table(
            "### The slowest rank, in ms",
            ["Case", "Heads", *_SPLITS.values(), "Balanced, mean TFLOP/s", _limits.HEADING],
            times,
        ),
        *table("### Bytes sent, beside an all-gather", ["Case", "All-gather, MiB", *_SPLITS.values()], sent),
    ]


def chart(_: Sequence[Row]) -> Chart:
    return Chart(description="", cases=[], panels={}, tick=1)


def line(row: Row) -> str:
    cells = (
        f"{name.lower()} {_imbalance(row, split)} {_sent(row, split)}" for split, name in _SPLITS.items()
    )
    return f"{row['case']:32} {'   '.join(cells)}"
