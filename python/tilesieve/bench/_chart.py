"""A bar chart of TFLOP/s as SVG: a panel for each phase, a cluster of bars for each case."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from tilesieve.bench._results import OURS, Row
from tilesieve.bench._summary import is_loss, label, peers_timed, speedup, teraflops

# From Okabe and Ito's palette, which colour-blind readers can tell apart; ours comes first.
_BAR_COLOURS = ("#0072b2", "#e69f00", "#a0a0a0", "#009e73", "#cc79a7")
_INK, _FAINT, _GRID, _LOSS = "#1f2328", "#656d76", "#e4e7eb", "#cf222e"

_MARGIN = 16
_NAMES_WIDTH = 176
_PLOT_WIDTH = 290
_PANEL_WIDTH = _PLOT_WIDTH + 84  # the rest holds the speed-up, and a gap
_HEADER_HEIGHT = 100
_BAR_HEIGHT = 7
_CLUSTER_HEIGHT = 28
_TICK = 100  # TFLOP/s


def _add(svg: Element, tag: str, **attributes: str | float) -> Element:
    spelled = {
        name.replace("_", "-"): value if isinstance(value, str) else f"{round(value, 1):g}"
        for name, value in attributes.items()
    }
    return SubElement(svg, tag, spelled)


def _text(svg: Element, text: str, x: float, y: float, **style: str | float) -> None:
    _add(svg, "text", x=x, y=y, **style).text = text


def _middle(index: int) -> float:
    return _HEADER_HEIGHT + (index + 0.5) * _CLUSTER_HEIGHT


def _draw_legend(svg: Element, colours: dict[str, str]) -> None:
    for index, (contender, colour) in enumerate(colours.items()):
        x = _MARGIN + 120 * index
        _add(svg, "rect", x=x, y=38, width=11, height=11, fill=colour)
        _text(svg, label(contender), x + 16, 48)


def _draw_panel(
    svg: Element, rows: Sequence[Row], phase: str, left: int, ticks: int, colours: dict[str, str]
) -> None:
    right = left + _PANEL_WIDTH - 2 * _MARGIN
    _text(svg, f"{phase.capitalize()}, TFLOP/s", left, _HEADER_HEIGHT - 24, font_weight="bold")
    _text(svg, "over the best peer", right, _HEADER_HEIGHT - 24, text_anchor="end", fill=_FAINT)
    for tick in range(ticks + 1):
        x = left + _PLOT_WIDTH * tick / ticks
        height = len(rows) * _CLUSTER_HEIGHT
        _add(svg, "rect", x=x, y=_HEADER_HEIGHT, width=1, height=height, fill=_GRID)
        text = str(tick * _TICK)
        _text(svg, text, x, _HEADER_HEIGHT - 5, text_anchor="middle", font_size=10, fill=_FAINT)

    for index, row in enumerate(rows):
        top = _middle(index) - len(row["timings"]) * _BAR_HEIGHT / 2
        for place, contender in enumerate(row["timings"]):
            width = _PLOT_WIDTH * teraflops(row, contender, phase) / (ticks * _TICK)
            y, colour = top + place * _BAR_HEIGHT, colours[contender]
            _add(svg, "rect", x=left, y=y, width=width, height=_BAR_HEIGHT - 1, fill=colour)
        ratio = min(speedup(row, peer, phase) for peer in peers_timed(row))
        colour = _LOSS if is_loss(ratio) else _INK
        _text(svg, f"{ratio:.2f}x", right, _middle(index) + 4, text_anchor="end", fill=colour)


def chart(title: str, rows: Sequence[Row]) -> str:
    """Draw rows that have peers; the figure beside each is our speed-up over the fastest peer."""
    phases = list(rows[0]["flops"])
    contenders = dict.fromkeys([OURS, *(name for row in rows for name in row["timings"])])
    colours = dict(zip(contenders, _BAR_COLOURS, strict=False))
    fastest = max(teraflops(row, name, phase) for row in rows for name in row["timings"] for phase in phases)
    width = _MARGIN + _NAMES_WIDTH + len(phases) * _PANEL_WIDTH
    height = _HEADER_HEIGHT + len(rows) * _CLUSTER_HEIGHT + _MARGIN

    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}")
    svg.attrib |= {"font-family": "Helvetica, Arial, sans-serif", "font-size": "12", "fill": _INK}
    _add(svg, "rect", width=width, height=height, fill="white")  # for dark themes
    _text(svg, title, _MARGIN, 25, font_size=15, font_weight="bold")
    _draw_legend(svg, colours)
    for index, row in enumerate(rows):
        _text(svg, row["case"], _MARGIN, _middle(index) + 4)
    for index, phase in enumerate(phases):
        left = _MARGIN + _NAMES_WIDTH + index * _PANEL_WIDTH
        _draw_panel(svg, rows, phase, left, math.ceil(fastest / _TICK), colours)
    indent(svg, space="")
    return tostring(svg, encoding="unicode") + "\n"
