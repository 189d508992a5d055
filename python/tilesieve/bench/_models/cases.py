"""The models that are timed, and the stock arrangements that each is timed beside."""

from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from tilesieve.bench._moe.cases import QWEN, Model
from tilesieve.bench._neighborhood import cases as neighborhood

UNCOMPILED = "uncompiled"  # Tilesieve's arrangement without `torch.compile`


@dataclass(frozen=True, kw_only=True)
class Case:
    """One row of the benchmark."""

    name: str
    peers: tuple[str, ...]
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int = 128
    inner: int
    tokens: int  # of a sequence, or of its cache
    batch: int = 1
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"

    def shape(self) -> dict[str, int | str]:
        """Describe the problem for the result file."""
        fields = ("layers", "hidden", "heads", "kv_heads", "head_size", "inner", "tokens", "batch", "device")
        dtype = str(self.dtype).removeprefix("torch.")
        return {**{name: getattr(self, name) for name in fields}, "dtype": dtype}


@dataclass(frozen=True, kw_only=True)
class TrainingCase(Case):
    vocabulary: int


@dataclass(frozen=True, kw_only=True)
class VideoCase(Case):
    attention: neighborhood.Case


@dataclass(frozen=True, kw_only=True)
class DecodingCase(Case):
    experts: Model


def _video(name: str, attention: neighborhood.Case, *peers: str) -> VideoCase:
    hidden = attention.heads * attention.head_size
    return VideoCase(
        name=name,
        peers=peers,
        layers=1,
        hidden=hidden,
        heads=attention.heads,
        kv_heads=attention.heads,
        head_size=attention.head_size,
        inner=4 * hidden,
        tokens=attention.tokens,
        dtype=attention.dtype,
        device=attention.device,
        attention=attention,
    )


def _on_gpu() -> list[Case]:
    windows = cast(dict[str, neighborhood.Case], neighborhood.cases())
    decoding = DecodingCase(
        name="qwen-decode-1",
        peers=("flash", "cudnn", "eager", UNCOMPILED),
        layers=8,
        hidden=QWEN.hidden,
        heads=32,
        kv_heads=4,
        inner=QWEN.inner,
        tokens=8192,
        experts=QWEN,
    )
    return [
        TrainingCase(
            name="llama-train",
            peers=("flex", "varlen", "cudnn", "eager", UNCOMPILED),
            layers=4,
            hidden=3072,
            heads=24,
            kv_heads=8,
            inner=8192,
            tokens=16384,
            vocabulary=32000,
        ),
        _video("dit-sliding", windows["hunyuan-na"], "flex", UNCOMPILED),
        _video("dit-strided", windows["hunyuan-gna"], "flex", UNCOMPILED),
        decoding,
        replace(decoding, name="qwen-decode-32", batch=32),
    ]


def _on_cpu() -> list[Case]:
    small: dict[str, Any] = {"peers": ("eager",), "layers": 2, "tokens": 256, "device": "cpu"}
    small |= {"hidden": 128, "inner": 128, "heads": 4, "kv_heads": 2, "head_size": 32}
    window = neighborhood.Case("", 1, 2, 32, (4, 8, 16), (3, 5, 7), dtype=torch.float32, device="cpu")
    experts = Model("", 8, 2, small["hidden"], small["inner"], "cpu")
    return [
        TrainingCase(name="cpu-train", **small, dtype=torch.float32, vocabulary=100),
        _video("cpu-dit", window, "eager"),
        DecodingCase(name="cpu-decode", **small, batch=3, experts=experts),
    ]


def cases() -> dict[str, Case]:
    """Return every case by name, in the order in which they run."""
    return {case.name: case for case in (*_on_gpu(), *_on_cpu())}
