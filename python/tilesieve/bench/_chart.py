"""A bar chart as SVG: a panel for each phase, a cluster of bars for each case."""

import math
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from tilesieve.bench._summary import is_loss, label

# From Okabe and Ito's palette, which colour-blind readers can tell apart; ours comes first.
_BAR_COLOURS = ("#0072b2", "#e69f00", "#a0a0a0", "#009e73", "#cc79a7")
_INK, _FAINT, _GRID, _LOSS = "#1f2328", "#656d76", "#e4e7eb", "#cf222e"

_MARGIN = 16
_NAMES_WIDTH = 176
_PLOT_WIDTH = 290
_PANEL_WIDTH = _PLOT_WIDTH + 84  # the rest holds the speed-up, and a gap
_HEADER_HEIGHT = 100
_BAR_HEIGHT = 6
_CLUSTER_HEIGHT = 30


class Cluster(NamedTuple):
    bars: dict[str, float]  # by contender, ours first
    speedup: float  # over the fastest peer


class Chart(NamedTuple):
    description: str
    cases: list[str]
    panels: dict[str, list[Cluster]]  # by title; a cluster for each case
    tick: int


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
    svg: Element, chart: Chart, title: str, left: int, ticks: int, colours: dict[str, str]
) -> None:
    right = left + _PANEL_WIDTH - 2 * _MARGIN
    _text(svg, title, left, _HEADER_HEIGHT - 24, font_weight="bold")
    _text(svg, "over the best peer", right, _HEADER_HEIGHT - 24, text_anchor="end", fill=_FAINT)
    for tick in range(ticks + 1):
        x = left + _PLOT_WIDTH * tick / ticks
        height = len(chart.cases) * _CLUSTER_HEIGHT
        _add(svg, "rect", x=x, y=_HEADER_HEIGHT, width=1, height=height, fill=_GRID)
        text = str(tick * chart.tick)
        _text(svg, text, x, _HEADER_HEIGHT - 5, text_anchor="middle", font_size=10, fill=_FAINT)

    for index, (bars, speedup) in enumerate(chart.panels[title]):
        top = _middle(index) - len(bars) * _BAR_HEIGHT / 2
        for place, (contender, value) in enumerate(bars.items()):
            width = _PLOT_WIDTH * value / (ticks * chart.tick)
            y, colour = top + place * _BAR_HEIGHT, colours[contender]
            _add(svg, "rect", x=left, y=y, width=width, height=_BAR_HEIGHT - 1, fill=colour)
        colour = _LOSS if is_loss(speedup) else _INK
        _text(svg, f"{speedup:.2f}x", right, _middle(index) + 4, text_anchor="end", fill=colour)


def draw(title: str, chart: Chart) -> str:
    """Return the text of the SVG file."""
    bars = [bar for panel in chart.panels.values() for cluster in panel for bar in cluster.bars.items()]
    colours = dict(zip(dict(bars), _BAR_COLOURS, strict=False))
    ticks = math.ceil(max(value for _, value in bars) / chart.tick)
    width = _MARGIN + _NAMES_WIDTH + len(chart.panels) * _PANEL_WIDTH
    height = _HEADER_HEIGHT + len(chart.cases) * _CLUSTER_HEIGHT + _MARGIN

    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}")
    svg.attrib |= {"font-family": "Helvetica, Arial, sans-serif", "font-size": "12", "fill": _INK}
    _add(svg, "rect", width=width, height=height, fill="white")  # for dark themes
    _text(svg, title, _MARGIN, 25, font_size=15, font_weight="bold")
    _draw_legend(svg, colours)
    for index, case in enumerate(chart.cases):
        _text(svg, case, _MARGIN, _middle(index) + 4)
    for index, panel in enumerate(chart.panels):
        _draw_panel(svg, chart, panel, _MARGIN + _NAMES_WIDTH + index * _PANEL_WIDTH, ticks, colours)
    indent(svg, space="")
    return tostring(svg, encoding="unicode") + "\n"
