"""A training step of a Llama-shaped model on packed documents."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, embedding, linear

import tilesieve
from tilesieve.bench._attention.contenders import varlen_attention
from tilesieve.bench._attention.flex import block_mask
from tilesieve.bench._attention.patterns import make_pattern
from tilesieve.bench._models import parts
from tilesieve.bench._models.cases import UNCOMPILED, TrainingCase
from tilesieve.bench._models.workload import Compile, Contender, as_written
from tilesieve.bench._results import OURS


class _Layer(nn.Module):
    def __init__(self, case: TrainingCase, draw: parts.Draw) -> None:
        super().__init__()
        self.attention_gain, self.mlp_gain = draw.gain(case.hidden), draw.gain(case.hidden)
        self.projections = parts.Projections(case, draw, normed_heads=False)
        self.gate_up = draw.matrix(2 * case.inner, case.hidden)
        self.down = draw.matrix(case.hidden, case.inner)

    def forward(self, h: Tensor, rotation: Tensor, operators: parts.Operators) -> Tensor:
        q, k, v = self.projections.before(operators.norm(h, self.attention_gain), rotation)
        x, h = operators.add_norm(self.projections.after(operators.attend(q, k, v)), h, self.mlp_gain)
        return h + linear(parts.swiglu(linear(x, self.gate_up)), self.down)


class Training(nn.Module):
    def __init__(self, case: TrainingCase) -> None:
        super().__init__()
        draw, self._case = parts.Draw(case), case
        self.embedding = nn.Parameter(draw.normal(case.vocabulary, case.hidden))
        self.layers = nn.ModuleList(_Layer(case, draw) for _ in range(case.layers))
        self.gain, self.head = draw.gain(case.hidden), draw.matrix(case.vocabulary, case.hidden)
        self._rotation = draw.rotation(case.tokens)
        self._text = torch.randint(
            case.vocabulary, (case.batch, case.tokens + 1), device=case.device, generator=draw.generator
        )
        self._pattern = make_pattern("causal_document", case.tokens, case.device)
        self._optimiser = torch.optim.AdamW(self.parameters(), lr=1e-5, fused=True)

    def _operators(self, name: str) -> parts.Operators:
        pattern, device = self._pattern, self._text.device
        lengths = [end - start for start, end in pairwise(pattern.offsets or ())]
        if name in (OURS, UNCOMPILED):
            mask = tilesieve.masks.documents(lengths, device=device)
            return parts.with_our_norms(lambda q, k, v: tilesieve.attention(q, k, v, mask))
        if name == "varlen":
            return parts.with_stock_norms(varlen_attention(pattern, self._case.batch, device))
        if name == "flex":
            blocks = block_mask(pattern, device)
            return parts.with_stock_norms(lambda q, k, v: parts.flex(q, k, v, blocks))
        backend = parts.BACKENDS[name]

        def each_document(*qkv: Tensor) -> Tensor:
            documents = zip(*(torch.split(x, lengths, 1) for x in qkv), strict=True)
            return torch.cat([parts.sdpa(backend, q, k, v, causal=True) for q, k, v in documents], 1)

        return parts.with_stock_norms(each_document)

    def _held(self) -> Iterator[Tensor]:
        yield from (*self.parameters(), self._rotation, self._text)
        for state in self._optimiser.state.values():
            yield from state.values()

    def contender(self, name: str, compile_layer: Compile) -> Contender:
        operators, apply = self._operators(name), compile_layer(_Layer.forward)

        def loss() -> Tensor:
            h = embedding(self._text[:, :-1], self.embedding)
            for layer in self.layers:
                h = apply(layer, h, self._rotation, operators)
            logits = linear(operators.norm(h, self.gain), self.head)
            return cross_entropy(logits.flatten(0, 1), self._text[:, 1:].flatten())

        def gradients() -> list[Tensor]:
            return [each.flatten()[None] for each in torch.autograd.grad(loss(), list(self.parameters()))]

        def step() -> None:
            try:
                loss().backward()
                self._optimiser.step()
            finally:
                self._optimiser.zero_grad()

        return Contender(gradients, step, self._held)

    def reference(self) -> list[Tensor]:
        return self.contender("eager", as_written).results()

    def flops(self) -> int:
        case = self._case
        products = 6 * case.tokens * (parts.matrix_weights(self.layers) + self.head.numel())
        attention = 14 * case.layers * case.heads * case.head_size * self._pattern.visible_pairs()
        return case.batch * (products + attention)

    def bytes(self) -> int:
        return sum(each.nbytes for each in self.parameters())
