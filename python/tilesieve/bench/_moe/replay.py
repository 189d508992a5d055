"""The calls of a CUDA graph, with their weights out of the L2 cache."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tilesieve.bench._moe.cases import Tokens
from tilesieve.bench._moe.weights import Weights
from tilesieve.bench._replay import Replay

T = TypeVar("T")

_CACHES_BETWEEN_USES = 2
_CACHES_PER_REPLAY = 16  # so that the time to start the graph is lost in the rest
_SPARE_BYTES = 6e9  # for the copies of each format


def rotation(active_bytes: float, model_bytes: float, cache_bytes: int) -> tuple[int, int]:
    """Return how many copies of the weights a graph cycles through, and how many times.

    L2 keeps a few lines however much passes through it, so no copy is read twice if memory allows.
    """
    calls = math.ceil(_CACHES_PER_REPLAY * cache_bytes / active_bytes)
    fewest = 2 + int(_CACHES_BETWEEN_USES * cache_bytes // active_bytes)
    copies = max(fewest, min(calls, int(_SPARE_BYTES // model_bytes)))
    return copies, math.ceil(calls / copies)


class Trial(NamedTuple):
    """What every contender of a case is given."""

    weights: Weights
    tokens: Tokens
    active_experts: int

    def layers(self, bits: float, convert: Callable[..., T], *options: Hashable) -> list[T]:
        """Return the weights for each call of a graph, in a format that has so many bits a weight."""
        model, copies, laps = self.weights.model, 1, 1
        if model.device == "cuda":
            each, cache = model.expert_weights * bits / 8, torch.cuda.get_device_properties().L2_cache_size
            copies, laps = rotation(self.active_experts * each, model.experts * each, cache)
        return self.weights.copies(copies, convert, *options) * laps


class Contender(NamedTuple):
    replays: dict[str, Replay[Any, Tensor]]  # by phase: "layer", "products" or both
    out: Tensor  # the layer's result, as these calls compute it
