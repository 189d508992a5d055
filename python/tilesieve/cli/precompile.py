"""`tilesieve precompile`: fill the kernel cache ahead of time, with no GPU."""

import argparse
import multiprocessing
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tilesieve._kernels import Compilation, KernelSpec, compile_kernel, kernel_specs
from tilesieve.cli._flags import FLOAT_DTYPES


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "precompile",
        help="compile GPU kernels into the cache",
        description="Compile GPU kernels into the cache, so that no first call waits for one. Needs no GPU.",
    )
    parser.add_argument("--arch", required=True, help="the GPU's architecture, such as sm_90a for an H100")
    parser.add_argument(
        "--model",
        type=Path,
        metavar="CONFIG",
        help="a transformers config.json or its folder, for just the kernels of that model",
    )
    parser.add_argument(
        "--dtype", choices=FLOAT_DTYPES, help="the model's, if it is not that of its config.json"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        action="extend",
        metavar="PATTERN",
        help="only kernels whose names contain one of these; * and ? are wildcards",
    )
    parser.add_argument(
        "--jobs",
        type=int,
        default=len(os.sched_getaffinity(0)),
        metavar="N",
        help="kernels to compile at once (default: one for each CPU)",
    )
    parser.add_argument(
        "--copy-to", type=Path, metavar="FOLDER", help="also copy them here, to carry elsewhere"
    )
    parser.add_argument("--list", action="store_true", help="print the kernels' names and compile nothing")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    try:
        specs = _select(_candidates(arguments), arguments.arch, arguments.only)
        if arguments.list:
            print(*(spec.name for spec in specs), sep="\n")
            return 0
        files = _compile_all(specs, arguments.arch, arguments.jobs)
        print(f"The kernels are in {files[0].parent}")
        if arguments.copy_to:
            arguments.copy_to.mkdir(parents=True, exist_ok=True)
            for file in files:
                shutil.copy(file, arguments.copy_to)
    except (OSError, RuntimeError, ValueError) as error:
        print(f"tilesieve precompile: {error}", file=sys.stderr)
        return 1
    return 0


def _candidates(arguments: argparse.Namespace) -> list[KernelSpec]:
    if arguments.model is None:
        if arguments.dtype:
            raise ValueError("--dtype needs --model; without one, try --only")
        return kernel_specs(arguments.arch)
    from tilesieve._precompile.calls import model_kernels
    from tilesieve._precompile.model import read_model

    model = read_model(arguments.model.expanduser(), arguments.dtype)
    print(f"The model has {model}", file=sys.stderr)
    return model_kernels(model, arguments.arch)


def _select(specs: list[KernelSpec], architecture: str, patterns: list[str] | None) -> list[KernelSpec]:
    if not specs:
        raise ValueError(f"there are no kernels for {architecture}")
    chosen: dict[KernelSpec, None] = {}
    for pattern in patterns or ["*"]:
        matches = [spec for spec in specs if fnmatchcase(spec.name, f"*{pattern}*")]
        if not matches:
            raise ValueError(f"--only {pattern!r} matches no kernel for {architecture}; --list names them")
        chosen |= dict.fromkeys(matches)
    return list(chosen)


def _compile_all(specs: list[KernelSpec], architecture: str, jobs: int) -> list[Path]:
    if jobs < 1:
        raise ValueError(f"--jobs is {jobs}, but must be at least 1")
    # Threads would queue for a lock inside NVRTC. Forked workers need no imports, and never touch the GPU.
    pool = ProcessPoolExecutor(min(jobs, len(specs)), multiprocessing.get_context("fork"))
    try:
        names = {pool.submit(_compile, spec, architecture): spec.name for spec in specs}
        for done, future in enumerate(as_completed(names), start=1):
            outcome = "cached  " if future.result().from_cache else "compiled"
            print(f"[{done:{len(str(len(specs)))}}/{len(specs)}] {outcome} {names[future]}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    return [future.result().file for future in names]


def _compile(spec: KernelSpec, architecture: str) -> Compilation:
    try:
        compilation = compile_kernel(spec, architecture)
    except (RuntimeError, ValueError) as error:
        raise RuntimeError(str(error)) from None  # the original holds a C++ object, which cannot be pickled
    if compilation.cache_error:
        raise RuntimeError(compilation.cache_error)
    return compilation
