"""Flags that several commands share."""

import argparse
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

FLOAT_DTYPES = ("bf16", "fp16", "fp32")
_LARGEST = 2**30


def _whole_number(text: str, least: int) -> int:
    if not text.isdecimal() or not least <= int(text) <= _LARGEST:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {_LARGEST}")
    return int(text)


def count(text: str) -> int:
    return _whole_number(text, 0)


def positive(text: str) -> int:
    return _whole_number(text, 1)


def usable_device(name: str) -> "torch.device":
    import torch

    try:
        return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError) as error:  # the first, from a PyTorch built without it
        raise ValueError(f"--device {name} cannot be used: {error}") from None


def add_size(group: Any, flag: str, summary: str, default: int | None = None, **options: Any) -> None:
    summary += "" if default is None else f" (default: {default})"
    group.add_argument(flag, type=positive, default=default, metavar="N", help=summary, **options)


def add_dtype(group: Any, choices: tuple[str, ...] = FLOAT_DTYPES) -> None:
    group.add_argument("--dtype", choices=choices, default="bf16", help="of the inputs (default: bf16)")


def add_heads(group: Any) -> None:
    add_size(group, "--batch", "sequences", 1)
    add_size(group, "--heads", "query heads", 8)
    add_size(group, "--kv-heads", "key and value heads (default: as --heads)")
    add_size(group, "--head-size", "channels of q and k", 128)


def _add_operands(group: Any) -> None:
    add_heads(group)
    add_size(group, "--value-size", "channels of v (default: as --head-size)")
    add_dtype(group, (*FLOAT_DTYPES, "fp8"))
    group.add_argument("--deterministic", action="store_true", help="add gradients up in a fixed order")


def add_attention(families: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = families.add_parser("attention", help="masked attention")
    group = parser.add_argument_group("problem")
    length = group.add_mutually_exclusive_group(required=True)
    add_size(length, "--tokens", "the length of a sequence")
    add_size(
        length, "--documents", "the lengths of packed documents, each of which sees only itself", nargs="+"
    )
    group.add_argument("--causal", action="store_true", help="a query sees no key ahead of it")
    add_size(group, "--window", "a query sees the keys less than so many positions away")
    add_size(group, "--global-tokens", "leading tokens that the window does not apply to")
    group.add_argument(
        "--pattern", metavar="NAME", help="one of the benchmark's masks, such as shared_question"
    )
    group.add_argument("--softcap", type=float, metavar="X", help="turn each score s into X tanh(s / X)")
    group.add_argument("--sink", action="store_true", help="give each head an attention sink")
    _add_operands(group)
    return parser


def add_neighborhood(families: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = families.add_parser("neighborhood", help="neighborhood attention")
    group = parser.add_argument_group("problem", "A window's flags take one value, or one for each axis.")
    add_size(group, "--grid", "the lengths of 1 to 3 axes", nargs="+", required=True)
    add_size(group, "--window", "the keys that a query sees along an axis (default: all)", nargs="+")
    add_size(group, "--stride", "neighbouring queries that share a window (default: 1)", nargs="+")
    add_size(group, "--dilation", "the distance between a window's keys (default: 1)", nargs="+")
    parser.set_defaults(stride=[1], dilation=[1])
    group.add_argument(
        "--causal",
        nargs="*",
        type=int,
        choices=(0, 1),
        help="1 where the window ends at the query; alone, all axes",
    )
    group.add_argument(
        "--extra-keys", type=count, default=0, metavar="N", help="keys that every query sees too"
    )
    _add_operands(group)
    return parser
