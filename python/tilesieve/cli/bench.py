"""`tilesieve bench`: time an operator family beside its peers, or write the performance page."""

import argparse
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from tilesieve.bench._merge import merge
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

    _add_family(
        commands,
        "attention",
        "masked attention, forward and backward, and decoding",
        cases="full-8k or 'causal*'",
        peers="cudnn, varlen, sdpa, flex and fa3 (if fa3-fwd is installed)",
        default_peers="all but flex, which needs compiling",
    )
    _add_family(
        commands,
        "models",
        "end to end: a training step, a video block and a decode step, beside the best of stock PyTorch",
        cases="llama-train or 'qwen*'",
        peers="flex, varlen, cudnn, flash, eager and uncompiled (our own, without torch.compile)",
        default_peers="all",
    )
    _add_family(
        commands,
        "moe",
        "sparse NVFP4 experts: the whole layer, and its two GEMMs",
        cases="qwen3-30b-16 or '*-8192'",
        peers="bf16, fp8, fp32 and warp (our own warp-level kernel)",
        default_peers="all",
    )
    _add_family(
        commands,
        "neighborhood",
        "neighborhood attention against NATTEN's recorded times, and the warp-level attention kernels",
        cases="nat-7 or 'hunyuan*'",
        peers="cudnn, flash and sdpa",
        default_peers="all",
    )
    _add_family(
        commands,
        "norm",
        "RMSNorm and PolyNorm, with their fused and grouped forms, against a copy's bandwidth",
        cases="rms-32768x4096 or '*-1x4096'",
        peers="eager, compiled and liger (if liger-kernel is installed)",
        default_peers="all but compiled, which is torch.compile",
    )
    _add_family(
        commands,
        "parallel",
        "attention over 8 to 64 ranks, simulated on one device: their balance, and the bytes sent",
        cases="causal-8x128k or '*-8x128k'",
    )
    merging = commands.add_parser("merge", help=f"put a run's rows into {RESULTS_FOLDER}, keeping the others")
    merging.add_argument("file", type=Path, metavar="FILE", help="the JSON file of a run of some cases")
    merging.set_defaults(command=_merge)
    report = commands.add_parser("report", help=f"write docs/performance.md from {RESULTS_FOLDER}")
    report.set_defaults(command=_report)


def _add_family(
    commands: Any, name: str, summary: str, *, cases: str, peers: str = "", default_peers: str = ""
) -> None:
    parser = commands.add_parser(name, help=summary)
    parser.add_argument(
        "--cases",
        nargs="+",
        default=["*"],
        metavar="PATTERN",
        help=f"only these cases, such as {cases}; * and ? are wildcards",
    )
    if peers:
        parser.add_argument(
            "--peers",
            nargs="*",
            metavar="NAME",
            help=f"any of {peers}, or all; nothing for none (default: {default_peers})",
        )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help=f"the JSON file (default: one in {RESULTS_FOLDER})"
    )
    parser.set_defaults(command=_family, family=name, peers=None)


def run(arguments: argparse.Namespace) -> int:
    command: Callable[[argparse.Namespace], int] = arguments.command
    try:
        return command(arguments)
    except (ValueError, OSError) as error:
        print(f"tilesieve bench: {error}", file=sys.stderr)
        return 1


def _family(arguments: argparse.Namespace) -> int:
    family = import_module(f"tilesieve.bench._{arguments.family}.run")
    return 0 if family.run(arguments.cases, arguments.peers, arguments.output) else 1


def _merge(arguments: argparse.Namespace) -> int:
    print(f"Wrote {merge(arguments.file)}")
    return 0


def _report(_: argparse.Namespace) -> int:
    for path in write_page():
        print(f"Wrote {path}")
    return 0
