"""Tables for a terminal."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """`alignments` has < or > for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(alignments, widths, strict=True)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]
