"""`tilesieve cache`: look into the kernel cache, or clear it."""

import argparse
import sys
from typing import Any

from tilesieve._cache import cache_files, cache_folder, describe_kernels


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "cache", help="list or clear the compiled kernels", description="The cache of compiled kernels."
    )
    parser.set_defaults(run=run)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    commands.add_parser("list", help="print each kernel's name and architecture").set_defaults(command=_list)
    clear = commands.add_parser("clear", help="delete the kernels, and nothing else in their folder")
    clear.add_argument("--all", action="store_true", help="also forget which GPUs have passed the self-test")
    clear.set_defaults(command=_clear)


def run(arguments: argparse.Namespace) -> int:
    try:
        arguments.command(arguments)
    except (OSError, RuntimeError) as error:
        print(f"tilesieve cache: {error}", file=sys.stderr)
        return 1
    return 0


def _list(_: argparse.Namespace) -> None:
    kernels = cache_files("kernel")
    for file in kernels:
        print(file.name.rsplit(".", 2)[0])
    print(f"{describe_kernels(kernels)} in {cache_folder()}")


def _clear(arguments: argparse.Namespace) -> None:
    kernels, records = cache_files("kernel"), cache_files("record")
    report = f"Deleted {describe_kernels(kernels)} from {cache_folder()}"
    for file in (*kernels, *cache_files("leftover"), *(records if arguments.all else ())):
        file.unlink(missing_ok=True)
    print(report)
    if records:
        print(
            "Deleted the self-test's records too"
            if arguments.all
            else "Kept the self-test's records; --all deletes them"
        )
