"""`tilesieve selftest`: every back end of this machine against the reference."""

import argparse
import sys
from typing import Any

_LONGEST_TIMEOUT = 86400


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "selftest",
        help="check every back end, and enable the native FP4 kernels if they pass",
        description="Check the CPU and every back end of a GPU against float64, each in a process of its "
        "own, and print a report for a bug ticket. The native FP4 kernels serve a kind of GPU once they "
        "have passed on it.",
    )
    parser.add_argument("--device", help="a GPU such as cuda:1, or cpu (default: cuda:0 if there is one)")
    parser.add_argument(
        "--only",
        nargs="+",
        action="extend",
        metavar="BACKEND",
        help="any of cpu, hopper, warp-level, decoding, emulated-fp4 and native-fp4 (default: all there are)",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=900,
        metavar="SECONDS",
        help="the limit for each back end, with the compiling of its kernels (default: 900)",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from tilesieve._selftest.run import selftest

    try:
        if not 0 < arguments.timeout <= _LONGEST_TIMEOUT:
            raise ValueError(
                f"--timeout is {arguments.timeout:g}, but must be above 0 and at most {_LONGEST_TIMEOUT}"
            )
        return 0 if selftest(arguments.device, arguments.only, arguments.timeout) else 1
    except (OSError, RuntimeError, ValueError) as error:
        print(f"tilesieve selftest: {error}", file=sys.stderr)
        return 1
