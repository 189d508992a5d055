"""The grids and windows that are timed, and the dense problems that accompany them."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tilesieve.bench._attention.cases import Case as DenseCase
from tilesieve.bench._neighborhood.axis import Axis


@dataclass(frozen=True)
class Case:
    """One row of the benchmark."""

    name: str
    batch: int
    heads: int
    head_size: int
    grid: tuple[int, ...]
    window: tuple[int, ...]
    stride: tuple[int, ...] | None = None
    dilation: int = 1
    text: int = 0  # tokens; with any, the case is joint attention on slices of packed QKV
    group: str = "recorded"
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"
    peers: tuple[str, ...] = ()
    yardstick: "Case | None" = None  # whose throughput this one's is set against, at the same clocks

    @property
    def tokens(self) -> int:
        """Count those on the grid, without the text."""
        return math.prod(self.grid)

    @property
    def strides(self) -> tuple[int, ...]:
        return self.stride or (1,) * len(self.grid)

    def visible(self, query: Tensor, key: Tensor) -> Tensor:
        """Say which pairs meet, without the library. Tokens are numbered row-major, and the text follows."""
        near = torch.ones((), dtype=torch.bool, device=query.device)
        inner = self.tokens
        for length, window, stride in zip(self.grid, self.window, self.strides, strict=True):
            inner //= length
            axis = Axis(length, window, stride, self.dilation, causal=False)
            near = near & axis.visible(query // inner % length, key // inner % length)
        return near | (query >= self.tokens) | (key >= self.tokens)

    def shape(self) -> dict[str, int | str]:
        """Describe the problem for the result file."""
        fields = {name: getattr(self, name) for name in ("batch", "heads", "head_size", "dilation", "text")}
        per_axis = {"grid": self.grid, "window": self.window, "stride": self.strides}
        return {
            **fields,
            **{name: "x".join(map(str, sizes)) for name, sizes in per_axis.items()},
            "tokens": self.tokens,
            "device": self.device,
            "dtype": str(self.dtype).removeprefix("torch."),
        }

    def flops(self) -> dict[str, int]:
        """Count visible pairs only: two matrix products forward and five backward."""
        pairs = self.tokens * (math.prod(self.window) + self.text) + self.text * (self.tokens + self.text)
        product = 2 * self.head_size * self.batch * self.heads * pairs
        return {"forward": 2 * product, "backward": 5 * product}


def _dense(group: str, peer: str, mask: str, length: str) -> DenseCase:
    tokens, batch = {"8k": (8192, 4), "32k": (32768, 1)}[length]
    return DenseCase(f"{group}-{mask}-{length}", group, mask, tokens, batch, peers=(peer,))


def cases() -> dict[str, Case | DenseCase]:
    """Return every case by name, in the order in which they run."""
    flux = Case("flux-na", 1, 24, 128, (256, 256), (80, 80))
    hunyuan = Case("hunyuan-na", 1, 24, 128, (30, 48, 80), (18, 24, 24))
    joint = replace(hunyuan, text=256, group="joint", yardstick=hunyuan)
    nat = Case("nat-7", 128, 2, 32, (56, 56), (7, 7))
    cpu = Case("cpu-13", 1, 8, 32, (56, 56), (13, 13), group="cpu", dtype=torch.float32, device="cpu")
    every: list[Case | DenseCase] = [
        _dense("card", "cudnn", "full", "8k"),
        Case("1d-32k", 1, 16, 128, (32768,), (2048,)),
        flux,
        replace(flux, name="flux-gna", stride=(16, 16)),
        hunyuan,
        replace(hunyuan, name="hunyuan-gna", stride=(16, 8, 8)),
        Case("image-17", 8, 16, 128, (64, 64), (17, 17)),
        nat,
        replace(nat, name="dinat-7", dilation=8),
        _dense("card", "cudnn", "full", "32k"),  # on both sides, to show a card that slows as it warms
        replace(joint, name="joint-21x30x52", grid=(21, 30, 52)),
        replace(joint, name="joint-33x45x80", grid=(33, 45, 80)),
        *(_dense("warp", "flash", mask, length) for mask in ("full", "causal") for length in ("8k", "32k")),
        replace(cpu, peers=("sdpa",)),
    ]
    return {case.name: case for case in every}
