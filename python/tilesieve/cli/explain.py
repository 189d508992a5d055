"""`tilesieve explain`: the plan for a mask or a window, with no GPU."""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

from tilesieve.cli import _flags

_TERMINAL_CELLS = 16  # two pictures then fit in 80 columns
_FILE_CELLS = 512


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "explain",
        help="show the tiles that a mask or a window skips",
        description="Show what the library plans for a mask or a window, and the speed-up that its tiles "
        "allow. Needs no GPU.",
    )
    parser.set_defaults(run=run)
    families = parser.add_subparsers(title="operators", metavar="OPERATOR", dest="family", required=True)
    for family in (_flags.add_attention(families), _flags.add_neighborhood(families)):
        group = family.add_argument_group("plan")
        group.add_argument("--arch", default="sm_90a", help="a GPU's architecture, or cpu (default: sm_90a)")
        group.add_argument(
            "--cells",
            type=_flags.count,
            default=_TERMINAL_CELLS,
            metavar="N",
            help=f"along a side of the printed picture; 0 for none (default: {_TERMINAL_CELLS})",
        )
        group.add_argument(
            "--picture", type=Path, metavar="FILE", help="also draw a PNG, SVG or PDF, with matplotlib"
        )


def run(arguments: argparse.Namespace) -> int:
    from tilesieve._explain import picture, report
    from tilesieve._explain.plan import Problem, plan_of
    from tilesieve._problems.grid import GridProblem
    from tilesieve._problems.sequence import SequenceProblem

    try:
        problem: Problem = (SequenceProblem if arguments.family == "attention" else GridProblem).of(arguments)
        ask = partial(plan_of, problem, arguments.arch, deterministic=arguments.deterministic)
        plan = ask(cells=max(arguments.cells, 1))
        print(
            problem,
            f"On {arguments.arch}, the tiles of one head:",
            "",
            *report.kernel_table(plan),
            "",
            *report.summary(plan),
            sep="\n",
        )
        if arguments.cells:
            print("", *picture.as_text(plan), sep="\n")
        if arguments.picture:
            picture.save(
                ask(cells=_FILE_CELLS), f"{problem}; {arguments.arch}", arguments.picture.expanduser()
            )
    except (OSError, RuntimeError, ValueError) as error:
        print(f"tilesieve explain: {error}", file=sys.stderr)
        return 1
    return 0
