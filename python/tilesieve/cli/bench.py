"""`tilesieve bench`: time an operator family beside its peers, or write the performance page."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tilesieve.bench._page import write_page
from tilesieve.bench._results import RESULTS_FOLDER


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "bench",
        help="time the operators beside their peers",
        description="Check an operator family against float64, and time it beside its peers.",
    )
    parser.set_defaults(run=run)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    attention = commands.add_parser("attention", help="masked attention, forward and backward")
    attention.add_argument(
        "--cases",
        nargs="+",
        default=["*"],
        metavar="PATTERN",
        help="only these cases, such as full-8k or 'causal*'; * and ? are wildcards",
    )
    attention.add_argument(
        "--peers",
        nargs="*",
        metavar="NAME",
        help="any of cudnn, varlen, sdpa and flex, or all; nothing for none "
        "(default: all but flex, which needs compiling)",
    )
    attention.add_argument(
        "--output", type=Path, metavar="FILE", help=f"the JSON file (default: one in {RESULTS_FOLDER})"
    )
    attention.set_defaults(command=_attention)

    report = commands.add_parser("report", help=f"write docs/performance.md from {RESULTS_FOLDER}")
    report.set_defaults(command=_report)


def run(arguments: argparse.Namespace) -> int:
    command: Callable[[argparse.Namespace], int] = arguments.command
    try:
        return command(arguments)
    except (ValueError, OSError) as error:
        print(f"tilesieve bench: {error}", file=sys.stderr)
        return 1


def _attention(arguments: argparse.Namespace) -> int:
    from tilesieve.bench._attention.run import run

    return 0 if run(arguments.cases, arguments.peers, arguments.output) else 1


def _report(_: argparse.Namespace) -> int:
    for path in write_page():
        print(f"Wrote {path}")
    return 0
