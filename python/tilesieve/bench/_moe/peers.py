"""The layer on PyTorch's grouped GEMMs, with the same weights stored densely."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, silu

from tilesieve.bench._moe.cases import Tokens
from tilesieve.bench._moe.replay import Contender, Trial
from tilesieve.bench._moe.weights import Weights
from tilesieve.bench._replay import Replay

# PyTorch tests its FP8 kernel only on groups of such multiples. Padding to them adds no tile.
_FP8_GROUP_ROWS = 16


class _Router:
    """Moves rows between the tokens' order and the experts'."""

    def __init__(self, tokens: Tokens, experts: int) -> None:
        self._tokens = tokens
        self._experts = torch.arange(experts, dtype=tokens.ids.dtype, device=tokens.ids.device)
        self._rows = torch.arange(tokens.ids.numel(), device=tokens.ids.device)

    def gather(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rows sorted by expert, where each expert's end, and the route of each row."""
        x, ids, _ = self._tokens
        experts, routes = ids.flatten().sort()
        ends = torch.searchsorted(experts, self._experts, right=True, out_int32=True)
        return x.index_select(0, routes // ids.shape[1]), ends, routes

    def combine(self, rows: Tensor, routes: Tensor) -> Tensor:
        """Gather, weigh and sum in one kernel."""
        weights = self._tokens.weights
        places = torch.empty_like(routes).scatter_(0, routes, self._rows).view(weights.shape)
        return embedding_bag(places, rows, mode="sum", per_sample_weights=weights)


def _swiglu(rows: Tensor) -> Tensor:
    gate, up = rows.chunk(2, -1)
    return silu(gate).mul_(up)


def dense_weights(weights: Weights, dtype: torch.dtype) -> list[Tensor]:
    return [each.dense.to(dtype)[each.orders].mT for each in (weights.gate_up, weights.down)]


def dense(trial: Trial, dtype: torch.dtype) -> Contender:
    """`torch._grouped_mm`."""
    layers = trial.layers(8 * dtype.itemsize, dense_weights, dtype)
    x, ids, route_weights = trial.tokens
    router = _Router(Tokens(x.to(dtype), ids, route_weights.to(dtype)), trial.weights.model.experts)

    def whole(layer: list[Tensor]) -> Tensor:
        rows, ends, routes = router.gather()
        inner = _swiglu(torch._grouped_mm(rows, layer[0], ends))
        return router.combine(torch._grouped_mm(inner, layer[1], ends), routes)

    replays = {"layer": Replay(whole, layers)}
    if x.is_cuda:
        rows, ends, _ = router.gather()
        inner = _swiglu(torch._grouped_mm(rows, layers[0][0], ends))

        def products(layer: list[Tensor]) -> Tensor:
            torch._grouped_mm(rows, layer[0], ends)
            return torch._grouped_mm(inner, layer[1], ends)

        replays["products"] = Replay(products, layers)
    return Contender(replays, replays["layer"].out)


class _Fp8(NamedTuple):
    values: Tensor  # uint8, which every operator can index
    scales: Tensor  # one for each row

    @staticmethod
    def of(rows: Tensor) -> "_Fp8":
        scales = rows.abs().amax(-1).float().clamp(min=1e-12) / torch.finfo(torch.float8_e4m3fn).max
        return _Fp8((rows / scales[:, None]).to(torch.float8_e4m3fn).view(torch.uint8), scales)

    def times(self, weights: "_Fp8", ends: Tensor) -> Tensor:
        a, b = (each.values.view(torch.float8_e4m3fn) for each in (self, weights))
        return torch._scaled_grouped_mm(
            a, b.mT, self.scales, weights.scales, ends, out_dtype=torch.bfloat16, use_fast_accum=True
        )


def _fp8_weights(weights: Weights) -> list[_Fp8]:
    both = (weights.gate_up, weights.down)
    return [_Fp8(*(tensor[each.orders] for tensor in _Fp8.of(each.dense))) for each in both]


def _padded(rows: Tensor, ends: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows with zeros after each group, the groups' new ends, and each row's new place."""
    counts = ends.diff(prepend=ends.new_zeros(1)).long()
    gaps = -counts % _FP8_GROUP_ROWS
    places = torch.arange(len(rows), device=rows.device) + (gaps.cumsum(0) - gaps).repeat_interleave(counts)
    padded = rows.new_zeros(len(rows) + int(gaps.sum()), rows.shape[1])
    return padded.index_copy_(0, places, rows), (ends + gaps.cumsum(0)).int(), places


def fp8(trial: Trial) -> Contender:
    """`torch._scaled_grouped_mm`: the products alone, on operands quantised beforehand."""
    layers = trial.layers(8, _fp8_weights)
    router = _Router(trial.tokens, trial.weights.model.experts)
    gathered, ends, routes = router.gather()
    padded, ends, places = _padded(gathered, ends)
    rows = _Fp8.of(padded)
    inner = _Fp8.of(_swiglu(rows.times(layers[0][0], ends)))

    def products(layer: list[_Fp8]) -> Tensor:
        rows.times(layer[0], ends)
        return inner.times(layer[1], ends)

    replay = Replay(products, layers)
    return Contender({"products": replay}, router.combine(replay.out[places], routes))
