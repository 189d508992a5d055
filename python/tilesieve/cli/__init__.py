"""The `tilesieve` command.

Each public module here is a subcommand. Its `add_parser(subparsers)` sets the default `run` to a function of
the parsed arguments, which returns an exit status or None. It imports PyTorch only when it runs.
"""

import argparse
import pkgutil
from collections.abc import Sequence
from importlib import import_module

import tilesieve

__all__ = ["main"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tilesieve", description=tilesieve.__doc__)
    parser.add_argument("--version", action="version", version=f"tilesieve {tilesieve.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            import_module(f"{__name__}.{module.name}").add_parser(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except ModuleNotFoundError as error:
        parser.exit(1, f"tilesieve: this command needs the Python package {error.name}, which is missing\n")
    except KeyboardInterrupt:
        return 130
