"""A decode step of a stack of layers shaped like Qwen3's mixtures of experts."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

import tilesieve
from tilesieve.bench._models import parts
from tilesieve.bench._models.cases import UNCOMPILED, DecodingCase
from tilesieve.bench._models.workload import Compile, Contender, as_written
from tilesieve.bench._moe.ours import sparse_layer
from tilesieve.bench._moe.peers import dense_weights
from tilesieve.bench._moe.report import BITS_PER_WEIGHT
from tilesieve.bench._moe.weights import Weights
from tilesieve.bench._replay import Replay
from tilesieve.bench._results import OURS

_DECISIVE = 100  # more than any two logits differ


class _DenseExperts(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.gate_up, self.down = map(nn.Buffer, dense_weights(weights, torch.bfloat16))

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Written in operators that the compiler fuses, apart from the two GEMMs."""
        experts, routes = ids.flatten().sort()
        ends = (experts <= torch.arange(len(self.down), device=x.device)[:, None]).sum(1).int()
        inner = parts.swiglu(torch._grouped_mm(x[routes // ids.shape[1]], self.gate_up, ends))
        rows = torch._grouped_mm(inner, self.down, ends)
        places = torch.empty_like(routes).scatter(0, routes, torch.arange(len(routes), device=x.device))
        return (rows[places.view(ids.shape)] * weights[..., None]).sum(1).to(x.dtype)


class _Layer(nn.Module):
    def __init__(self, case: DecodingCase, draw: parts.Draw) -> None:
        super().__init__()
        experts, self._top_k = case.experts.experts, case.experts.top_k
        self.attention_gain, self.experts_gain = draw.gain(case.hidden), draw.gain(case.hidden)
        self.projections = parts.Projections(case, draw, normed_heads=True)
        self.router = draw.matrix(experts, case.hidden)
        # Otherwise a rounding could send a token elsewhere in one arrangement, and none could be checked.
        chosen = draw.normal(case.batch, experts).topk(self._top_k).indices
        self.bias = nn.Buffer(
            torch.zeros(case.batch, experts, device=case.device).scatter(1, chosen, _DECISIVE)
        )
        cache = (case.batch, case.kv_heads, case.tokens, case.head_size)
        self.keys, self.values = nn.Buffer(draw.normal(*cache)), nn.Buffer(draw.normal(*cache))

    def forward(
        self,
        h: Tensor,
        position: Tensor,
        rotation: Tensor,
        operators: parts.Operators,
        experts: Callable[[Tensor, Tensor, Tensor], Tensor],
    ) -> Tensor:
        q, k, v = self.projections.before(operators.norm(h, self.attention_gain), rotation)
        self.keys[:, :, position] = k.transpose(1, 2)
        self.values[:, :, position] = v.transpose(1, 2)
        attended = operators.attend(q, self.keys.transpose(1, 2), self.values.transpose(1, 2))
        x, h = operators.add_norm(self.projections.after(attended), h, self.experts_gain)
        logits = linear(x[:, 0], self.router).float()
        ids = (logits + self.bias).topk(self._top_k, sorted=False).indices
        return h + experts(x[:, 0], ids, logits.gather(1, ids).softmax(-1))[:, None]


class Decoding:
    def __init__(self, case: DecodingCase) -> None:
        draw, self._case = parts.Draw(case), case
        self._layers = [_Layer(case, draw).requires_grad_(False) for _ in range(case.layers)]
        self._weights = Weights(case.experts)
        self._x, self._rotation = draw.normal(case.batch, 1, case.hidden), draw.rotation(1)
        self._position = torch.tensor([case.tokens - 1], device=case.device)

    def _operators(self, name: str) -> tuple[parts.Operators, list[nn.Module]]:
        case = self._case
        if name not in (OURS, UNCOMPILED):
            operators = parts.with_stock_norms(partial(parts.sdpa, parts.BACKENDS[name]))
            return operators, self._weights.copies(case.layers, _DenseExperts)
        lengths = torch.full((case.batch,), case.tokens, dtype=torch.int32, device=case.device)
        operators = parts.with_our_norms(lambda q, k, v: tilesieve.decode_attention(q, k, v, lengths=lengths))
        return operators, self._weights.copies(case.layers, sparse_layer, False)

    def contender(self, name: str, compile_layer: Compile) -> Contender:
        (operators, experts), apply = self._operators(name), compile_layer(_Layer.forward)

        def step(h: Tensor = self._x) -> Tensor:
            for layer, its_experts in zip(self._layers, experts, strict=True):
                h = apply(layer, h, self._position, self._rotation, operators, its_experts)
            return h

        def held() -> list[Tensor]:
            return [x for each in (*self._layers, *experts) for x in (*each.parameters(), *each.buffers())]

        replay = Replay(step, [self._x])
        return Contender(lambda: [replay.out.float() - self._x], step, held, replay.run)

    def reference(self) -> list[Tensor]:
        return self.contender("eager", as_written).results()

    def flops(self) -> int:
        case = self._case
        weights = parts.matrix_weights(self._layers[0]) + case.experts.top_k * case.experts.expert_weights
        return case.layers * case.batch * (2 * weights + 4 * case.heads * case.head_size * case.tokens)

    def bytes(self) -> int:
        active = sum(int(layer.bias.any(0).sum()) for layer in self._layers)
        rest = sum(x.nbytes for layer in self._layers for x in (*layer.parameters(), *layer.buffers()))
        return rest + int(active * self._case.experts.expert_weights * BITS_PER_WEIGHT / 8)
