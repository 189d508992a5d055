"""`tilesieve demo`: masked attention and the experts, checked and timed."""

import argparse
from typing import Any


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "demo",
        help="run attention and the experts once, checked and timed",
        description="Run masked attention and the experts, on the GPU if there is one, else on the CPU. "
        "Prints the time of each beside PyTorch's, and its error against float64.",
    )
    parser.set_defaults(run=run)


def run(_: argparse.Namespace) -> int:
    from tilesieve.bench._attention.demo import demo as attention
    from tilesieve.bench._machine import usable_gpu
    from tilesieve.bench._moe.demo import demo as experts

    gpu = usable_gpu()
    if gpu:
        print(f"Running on {gpu}. The first run compiles the kernels.", flush=True)
    else:
        print("Running on the CPU, since PyTorch sees no GPU from Ampere on.", flush=True)
    status = 0
    for family in (attention, experts):
        line, correct = family("cuda" if gpu else "cpu")
        print(line if correct else f"{line}: WRONG RESULT", flush=True)
        status |= not correct
    return status
