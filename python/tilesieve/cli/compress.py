"""`tilesieve compress`: make a checkpoint with sparse NVFP4 experts."""

import argparse
import math
import signal
import sys
from pathlib import Path
from typing import Any

from tilesieve.cli._flags import usable_device


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "compress",
        help="prune and quantise a model's experts",
        description="Prune a Hugging Face model's routed experts to paired 4:8 and quantise them to NVFP4, "
        "2.75 bits a weight. This uses no data, so it costs accuracy that a calibrated checkpoint does not.",
    )
    parser.add_argument(
        "model_dir", type=Path, metavar="MODEL_DIR", help="a folder with config.json and safetensors files"
    )
    parser.add_argument("out_dir", type=Path, metavar="OUT_DIR", help="a new or empty folder")
    parser.add_argument(
        "--no-quantize-activations",
        dest="quantize_activations",
        action="store_false",
        help="make a checkpoint whose activations stay in bfloat16 (W4A16, not W4A4)",
    )
    parser.add_argument("--device", default="cpu", help="where to compute, such as cuda (default: cpu)")
    parser.add_argument(
        "--shard-size",
        type=float,
        default=2,
        metavar="GB",
        help="the size of an output file, which is held in memory (default: 2)",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from tilesieve._checkpoints.compress import compress_model

    # So that `kill` cleans up as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        if not 0 < arguments.shard_size < math.inf:
            raise ValueError(f"--shard-size is {arguments.shard_size:g}, but must be a positive number of GB")
        compress_model(
            arguments.model_dir.expanduser(),
            arguments.out_dir.expanduser(),
            quantize_activations=arguments.quantize_activations,
            device=usable_device(arguments.device),
            shard_bytes=int(arguments.shard_size * 1e9),
        )
    except (OSError, RuntimeError, ValueError) as error:
        print(f"tilesieve compress: {error}", file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0
