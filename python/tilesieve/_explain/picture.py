"""The mask beside the forward pass's tiles. Queries run down, and keys across."""

from pathlib import Path

import torch
from torch import Tensor

from tilesieve._explain.plan import Plan

_MASK_LEGEND = ("hidden", "mixed", "visible")
_TILE_LEGEND = ("skipped", "partial", "full")
_MARKS = (". ", "++", "##")  # two characters make a square
_COLOURS = ("#f2f2f2", "#f0a030", "#205090")


def _tokens_in_cells(tokens: int, cells: int) -> Tensor:
    return (torch.arange(tokens) * cells // tokens).bincount(minlength=cells)


def levels(plan: Plan) -> tuple[Tensor, Tensor]:
    """For each cell, an index into each legend. A cell with tiles of several kinds counts as partial."""
    pairs = _tokens_in_cells(plan.queries, plan.cells).outer(_tokens_in_cells(plan.keys, plan.cells))
    forward = plan.kernels[0]
    visible, full, partial = (
        torch.tensor(counts).view_as(pairs)
        for counts in (plan.visible, forward.in_full_tiles, forward.in_partial_tiles)
    )
    return (visible > 0).int() + (visible == pairs), (full + partial > 0).int() + (full == pairs)


def as_text(plan: Plan) -> list[str]:
    def panel(title: str, cells: Tensor) -> list[str]:
        return [title, *("".join(_MARKS[level] for level in row) for row in cells.tolist())]

    def key(legend: tuple[str, ...]) -> str:
        return "  ".join(f"{mark[0]} {name}" for mark, name in zip(_MARKS, legend, strict=True))

    mask, tiles = levels(plan)
    left = [*panel("The mask", mask), key(_MASK_LEGEND)]
    right = [*panel("The forward pass's tiles", tiles), key(_TILE_LEGEND)]
    width = max(map(len, left)) + 4
    return [f"{first:{width}}{second}".rstrip() for first, second in zip(left, right, strict=True)]


def save(plan: Plan, title: str, path: Path) -> None:
    from matplotlib.colors import ListedColormap
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    figure = Figure(figsize=(11, 6), dpi=150, layout="constrained")
    figure.suptitle(title, wrap=True)
    panels = zip(
        ("The mask", "The forward pass's tiles"), levels(plan), (_MASK_LEGEND, _TILE_LEGEND), strict=True
    )
    for place, (name, cells, legend) in enumerate(panels, start=1):
        axes = figure.add_subplot(1, 2, place, title=name, xlabel="key", ylabel="query")
        extent = (0, plan.keys, plan.queries, 0)
        axes.imshow(
            cells.numpy(), ListedColormap(_COLOURS), vmin=0, vmax=2, extent=extent, interpolation="none"
        )
        axes.legend([Patch(color=colour) for colour in _COLOURS], legend, loc="upper right")
    figure.savefig(path)
