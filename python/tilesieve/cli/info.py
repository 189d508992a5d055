"""`tilesieve info`: versions, devices, back ends and the cache."""

import argparse
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

from tilesieve._cache import cache_files, cache_folder, describe_kernels
from tilesieve._native import library, toolchain
from tilesieve._selftest.environment import describe
from tilesieve._table import table


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "info",
        help="show versions, devices, back ends and the cache",
        description="Show what this installation has found. Compiles and runs no kernel.",
    )
    parser.set_defaults(run=run)


def run(_: argparse.Namespace) -> None:
    facts = [
        *describe().items(),
        ("NVRTC file", _or_fault(lambda: toolchain()[0])),
        ("CUDA headers", _or_fault(lambda: toolchain()[1])),
        ("Cache", _or_fault(lambda: f"{describe_kernels(cache_files('kernel'))} in {cache_folder()}")),
        *_seen_by_pytorch(),
    ]
    print(*table(facts, "<<"), sep="\n")


def _seen_by_pytorch() -> list[tuple[str, str]]:
    try:
        import torch
    except (ImportError, OSError) as error:  # the second, from one that lacks a library of its own
        standing = f"unusable: {error}" if find_spec("torch") else "not installed"
        return [("PyTorch", standing), ("GPU", "unknown: listing GPUs and their back ends needs PyTorch")]
    from tilesieve._selftest.devices import describe_gpu, describe_pytorch

    facts = list(describe_pytorch().items())
    for ordinal in range(torch.cuda.device_count()):
        facts.append(("GPU", _or_fault(partial(describe_gpu, ordinal))))
        facts.append(("  back ends", _or_fault(partial(_backends, ordinal))))
    if not torch.cuda.device_count():
        facts.append(("GPU", "none that PyTorch sees, so only the CPU back end can run"))
    return facts


def _or_fault(find: Callable[[], str]) -> str:
    """A broken installation is what this command is for."""
    try:
        return find()
    except (OSError, RuntimeError, ValueError) as error:
        return f"unusable: {error}"


def _backends(ordinal: int) -> str:
    import torch

    native = library()
    has_fp4 = native.moe_has_native_fp4(ordinal)  # refuses a GPU that is too old
    names = ["warp-level", "decoding"]
    if torch.cuda.get_device_capability(ordinal) == (9, 0):
        names.insert(
            0, "hopper (turned off by TILESIEVE_WARP_LEVEL)" if native.warp_level_forced() else "hopper"
        )
    if has_fp4:
        standing = "has passed" if native.moe_native_fp4_passed(ordinal) else "awaits"
        names.append(f"native-fp4 ({standing} the self-test)")
    return ", ".join(names)
