"""`tilesieve profile`: time one problem beside its peers, kernel by kernel."""

import argparse
import sys
from typing import Any

from tilesieve.cli import _flags


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "profile",
        help="time one problem beside its peers, kernel by kernel",
        description="Time one problem on random data: each back end's kernels, then all side by side.",
    )
    parser.set_defaults(run=run, backward=False, deterministic=False)
    families = parser.add_subparsers(title="operators", metavar="OPERATOR", dest="family", required=True)
    attention_peers = "warp-level, cudnn, flash, efficient, varlen, sdpa, fa3, flex"
    _add_method(_flags.add_attention(families), attention_peers, has_gradients=True)
    _add_method(_flags.add_neighborhood(families), attention_peers, has_gradients=True)
    _add_method(_add_decode(families), "sdpa", has_gradients=False)
    _add_method(_add_experts(families), "warp-level, bf16, fp32", has_gradients=False)
    _add_method(_add_norm(families), "eager, compiled, liger", has_gradients=True)


def _add_decode(families: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = families.add_parser("decode", help="one query against a cache")
    group = parser.add_argument_group("problem")
    _flags.add_size(group, "--tokens", "in each sequence's cache", required=True)
    _flags.add_size(group, "--page-size", "tokens in a page (default: no pages)")
    _flags.add_heads(group)
    _flags.add_dtype(group)
    return parser


def _add_experts(families: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = families.add_parser("experts", help="a layer of sparse NVFP4 experts")
    group = parser.add_argument_group("problem")
    _flags.add_size(group, "--tokens", "in the batch", required=True)
    _flags.add_size(group, "--experts", "in the layer", required=True)
    _flags.add_size(group, "--top-k", "experts for each token", required=True)
    _flags.add_size(group, "--hidden", "the model's width", required=True)
    _flags.add_size(group, "--inner", "an expert's width", required=True)
    group.add_argument(
        "--no-quantize-activations",
        dest="quantize_activations",
        action="store_false",
        help="keep the activations in bfloat16 (W4A16, not W4A4)",
    )
    return parser


def _add_norm(families: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = families.add_parser("norm", help="RMSNorm or PolyNorm")
    group = parser.add_argument_group("problem")
    group.add_argument(
        "--operator",
        choices=("rms", "add-rms", "poly", "gated", "grouped", "scored"),
        default="rms",
        help="the last four are PolyNorm; scored is grouped, with scores and a clamp (default: rms)",
    )
    _flags.add_size(group, "--rows", "to normalise", required=True)
    _flags.add_size(group, "--width", "of a row", required=True)
    _flags.add_size(group, "--experts", "that share the rows, for grouped and scored")
    _flags.add_dtype(group)
    return parser


def _add_method(parser: argparse.ArgumentParser, peers: str, *, has_gradients: bool) -> None:
    group = parser.add_argument_group("method")
    if has_gradients:
        group.add_argument("--backward", action="store_true", help="time the backward pass too")
    group.add_argument(
        "--backends",
        nargs="+",
        action="extend",
        metavar="NAME",
        help=f"any of tilesieve, {peers}, or all (default: tilesieve and the quickest peers to set up)",
    )
    _flags.add_size(group, "--warmup-steps", "calls before any is timed", 10)
    group.add_argument("--device", help="cpu, or a GPU such as cuda:1 (default: cuda if there is one)")
    group.add_argument(
        "--dry-run", action="store_true", help="list the back ends and our plans; time nothing"
    )


def run(arguments: argparse.Namespace) -> int:
    import torch

    from tilesieve._profile.run import profile

    try:
        if arguments.backward and arguments.dtype == "fp8":
            raise ValueError("--backward excludes --dtype fp8, in which attention has no gradients")
        device = _flags.usable_device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"--device is {arguments.device}, but must be the CPU or a CUDA GPU")
        with torch.cuda.device(device if device.type == "cuda" else -1):
            return 0 if profile(arguments, device.type) else 1
    except (RuntimeError, ValueError) as error:
        print(f"tilesieve profile: {error}", file=sys.stderr)
        return 1
