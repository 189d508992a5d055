"""How the rows stand against their goals, across the families."""

from collections.abc import Iterable
from typing import NamedTuple

from tilesieve.bench._summary import table


class Standing(NamedTuple):
    """One figure that has a goal. If the goal is under the floor, less is better."""

    case: str
    measure: str
    figure: float
    floor: float
    goal: float
    unit: str = "x"
    digits: int = 2

    def shortfall(self, of: float) -> float:
        """Return how much faster the row must run to reach a figure, judging it as it is printed."""
        ratio = of / max(round(self.figure, self.digits), 10**-self.digits)
        return (1 / ratio if self.goal < self.floor else ratio) - 1

    def cells(self) -> list[str]:
        missed = " (misses the floor)" if self.shortfall(self.floor) > 0 else ""
        return [
            f"{self.shortfall(self.goal):.1%}",
            f"`{self.case}`",
            self.measure,
            f"{self.figure:.{self.digits}f}{self.unit}{missed}",
            limits_text(self.floor, self.goal, unit=self.unit),
        ]


def limits_text(*limits: float | None, unit: str = "x") -> str:
    """Give a floor and a goal."""
    return " / ".join(f"{limit:g}{unit}" for limit in limits if limit is not None)


def ranking(machine: str, standings: Iterable[Standing]) -> list[str]:
    """Return a section with the figures that miss their goals, the furthest first."""
    judged = sorted(standings, key=lambda each: -each.shortfall(each.goal))
    if not judged:
        return []
    missed = [each for each in judged if each.shortfall(each.goal) > 0]
    floors = sum(each.shortfall(each.floor) > 0 for each in judged)
    counts = (
        f"Figures that have a goal: {len(judged)}. Short of it: {len(missed)}. Short of the floor: {floors}."
    )
    caption = "The distance is how much faster a case must run to reach its goal:"
    header = ["Distance", "Case", "Measure", "Result", "Floor / goal"]
    lines = [each.cells() for each in missed]
    return [f"## Distance from the goals on {machine}", counts, *table(caption, header, lines)]
