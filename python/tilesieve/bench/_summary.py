"""Figures derived from result rows, and the tables that hold them."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean

from tilesieve.bench._results import OURS, Row

_LABELS = {
    OURS: "Tilesieve",
    "cudnn": "cuDNN",
    "flash": "FlashAttention-2",
    "natten": "NATTEN, recorded",
    "flex": "FlexAttention",
    "varlen": "varlen_attn",
    "sdpa": "SDPA, dense mask",
    "w4a4": "W4A4",
    "w4a16": "W4A16",
    "w4a4-warp": "W4A4, warp-level",
    "w4a16-warp": "W4A16, warp-level",
    "bf16": "PyTorch bf16",
    "fp8": "PyTorch FP8",
    "fp32": "PyTorch fp32",
    "eager": "PyTorch eager",
    "compiled": "torch.compile",
    "uncompiled": "Tilesieve, not compiled",
    "fa3": "FlashAttention-3",
    "liger": "Liger",
    "rms_norm": "F.rms_norm",
}
MIB = 2**20


def label(contender: str) -> str:
    """Return the name under which readers know a contender."""
    return _LABELS[contender]


def is_timed(row: Row, contender: str, phase: str) -> bool:
    """Say whether the row has that time; a contender may have failed, or not been asked for."""
    return phase in row["timings"].get(contender, {})


def milliseconds(row: Row, contender: str, phase: str) -> float:
    """Return the median time of a call."""
    return row["timings"][contender][phase]["median"]


def teraflops(row: Row, contender: str, phase: str) -> float:
    """Return the useful TFLOP/s."""
    return row["flops"][phase] / milliseconds(row, contender, phase) / 1e9


def speedup(row: Row, peer: str, phase: str, ours: str = OURS) -> float:
    """Return the peer's time over ours: below 1, we lose."""
    return milliseconds(row, peer, phase) / milliseconds(row, ours, phase)


def is_loss(ratio: float) -> bool:
    """Judge a ratio as it is printed, so that no 1.00x is called slower."""
    return round(ratio, 2) < 1


def ratio_text(ratio: float) -> str:
    """Spell out a loss, so that nobody can miss it."""
    return f"{ratio:.2f}x (slower)" if is_loss(ratio) else f"{ratio:.2f}x"


def verdict(figure: float, floor: float | None, goal: float | None) -> str:
    """Return what follows a figure, which should be rounded as it is printed."""
    if floor is not None and figure < floor:
        return " (misses the floor)"
    return " (reaches the goal)" if goal is not None and figure >= goal else ""


def time_text(row: Row, contender: str, phase: str) -> str:
    """Give milliseconds, then TFLOP/s in brackets."""
    return f"{milliseconds(row, contender, phase):.3f} ({teraflops(row, contender, phase):.3g})"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Make a Markdown table that lines up in a terminal too."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def speedup_cells(rows: Sequence[Row], peer: str, phase: str, ours: str = OURS) -> list[str]:
    """Give the geometric mean of the rows' speed-ups, and the worst of them."""
    ratios = [speedup(row, peer, phase, ours) for row in rows]
    return [ratio_text(geometric_mean(ratios)), ratio_text(min(ratios))]


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a heading or caption and its table, or nothing if there are no rows."""
    return [title, _table(header, rows)] if rows else []


def losses(contests: Iterable[tuple[Row, str, str]]) -> list[str]:
    """Return a section with each (row, peer, phase) that we lose, or nothing if we lose none."""
    lines = [
        [f"`{row['case']}`", phase, label(peer), f"{ratio:.2f}x"]
        for row, peer, phase in contests
        if is_loss(ratio := speedup(row, peer, phase))
    ]
    return table("### Where Tilesieve is slower", ["Case", "Pass", "Peer", "Speed-up"], lines)


def worst_errors(title: str, headings: Mapping[str, str], rows: Sequence[Row]) -> list[str]:
    """Return a section with a line for each dtype, and a column for each result that `headings` names."""
    lines = []
    for dtype in dict.fromkeys(row["shape"]["dtype"] for row in rows):
        errors = [row["errors"] for row in rows if row["shape"]["dtype"] == dtype]
        columns = ([each[name] for each in errors if name in each] for name in headings)
        lines.append([str(dtype), *(f"{max(column):.1e}" if column else "-" for column in columns)])
    return table(title, ["Type", *headings.values()], lines)


def failed_peers(rows: Sequence[Row]) -> list[str]:
    """Return a section that says why each failed, or nothing if none did."""
    lines = [
        f"- {label(peer)} in `{row['case']}`: {reason}"
        for row in rows
        for peer, reason in row["failures"].items()
    ]
    return ["### Peers that failed", "\n".join(lines)] if lines else []
