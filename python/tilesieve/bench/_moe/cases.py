"""The models and routings that are timed."""

import zlib
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Model(NamedTuple):
    name: str
    experts: int
    top_k: int
    hidden: int
    inner: int
    device: str = "cuda"

    @property
    def expert_weights(self) -> int:
        return 3 * self.hidden * self.inner


class Tokens(NamedTuple):
    x: Tensor  # bfloat16 [tokens, hidden]
    ids: Tensor  # int32 [tokens, top_k]
    weights: Tensor  # bfloat16 [tokens, top_k]


QWEN = Model("qwen3-30b", 128, 8, 2048, 768)
_KIMI = Model("kimi-ep8", 48, 1, 7168, 2048)
_MIXTRAL = Model("mixtral-8x7b", 8, 2, 4096, 14336)
SMALL = Model("cpu", 16, 4, 1024, 512, "cpu")


@dataclass(frozen=True)
class Case:
    """One row of the benchmark."""

    model: Model
    tokens: int
    skewed: bool = False

    @property
    def name(self) -> str:
        return f"{self.model.name}{'-skewed' * self.skewed}-{self.tokens}"

    @property
    def device(self) -> str:
        return self.model.device

    @property
    def peers(self) -> tuple[str, ...]:
        return ("warp", "bf16", "fp8") if self.device == "cuda" else ("bf16", "fp32")

    def inputs(self) -> Tokens:
        """Route on the CPU, so that every machine times the same routing."""
        model, seed = self.model, zlib.crc32(self.name.encode())
        generator = torch.Generator().manual_seed(seed)
        logits = torch.randn(self.tokens, model.experts, generator=generator)
        if self.skewed:
            logits += torch.randn(model.experts, generator=generator)
        logits, ids = logits.to(model.device).topk(model.top_k)
        generator = torch.Generator(model.device).manual_seed(seed + 1)
        x = torch.randn(self.tokens, model.hidden, device=model.device, generator=generator)
        return Tokens(x.bfloat16(), ids.int(), logits.softmax(-1).bfloat16())

    def shape(self, tokens: Tokens) -> dict[str, int | str]:
        """Describe the problem for the result file."""
        counts = tokens.ids.flatten().cpu().bincount()
        return {
            **self.model._asdict(),
            "tokens": self.tokens,
            "active_experts": int(counts.count_nonzero()),
            "busiest_expert": int(counts.max()),
        }

    def flops(self) -> int:
        """Count the pruned weights too, as a dense product would."""
        return 2 * self.tokens * self.model.top_k * self.model.expert_weights


def cases() -> dict[str, Case]:
    """Return every case by name. Those of a model are neighbours, since they share its weights."""
    counts = (1, 16, 128, 1024, 8192)
    every = [
        *(Case(QWEN, tokens) for tokens in counts),
        *(Case(QWEN, tokens, skewed=True) for tokens in (128, 8192)),
        *(Case(model, tokens) for model in (_KIMI, _MIXTRAL) for tokens in counts),
        *(Case(SMALL, tokens) for tokens in (1, 16, 128)),
    ]
    return {case.name: case for case in every}
