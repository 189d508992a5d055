"""Tilesieve on one case: its tensors and its two passes."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import tilesieve
from tilesieve.bench._attention.cases import Inputs
from tilesieve.bench._attention.check import Outputs
from tilesieve.bench._neighborhood.cases import Case


def _in_a_row(*parts: Tensor) -> Tensor:
    """Join the grid's tokens and the text's into [batch, tokens, heads, size]."""
    rows = [part.detach().flatten(1, -3) for part in parts]
    return rows[0] if len(rows) == 1 else torch.cat(rows, 1)


class Ours:
    def __init__(self, case: Case) -> None:
        # Seeded by name, so that no case can pass on another's stale output.
        generator = torch.Generator(case.device).manual_seed(zlib.crc32(case.name.encode()))

        def draw(*axes: int) -> Tensor:
            shape = (case.batch, *axes, case.heads, case.head_size)
            return torch.randn(shape, dtype=case.dtype, device=case.device, generator=generator)

        if case.text:
            tensors = [*draw(*case.grid, 3).unbind(-3), *draw(case.text, 3).unbind(-3)]
            self._d_outs = [draw(*case.grid), draw(case.text)]
        else:
            tensors = [draw(*case.grid) for _ in "qkv"]
            self._d_outs = [draw(*case.grid)]
        # Each slice is a leaf, so that the backward pass ends at the operator.
        self.inputs = [tensor.detach().requires_grad_() for tensor in tensors]
        self._case = case
        self._options: dict[str, Any] = {"stride": case.strides, "dilation": case.dilation}

    def forward(self) -> list[Tensor]:
        """Run the forward pass as training does, keeping what the backward pass needs."""
        q, k, v, *text = self.inputs
        window = self._case.window
        if not text:
            return [tilesieve.neighborhood_attention(q, k, v, window, **self._options)]
        text_q, text_k, text_v = text
        return list(tilesieve.joint_attention(q, k, v, text_q, text_k, text_v, window, **self._options))

    def backward(self, outs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return the gradient of each input; this may be repeated on one output."""
        return torch.autograd.grad(outs, self.inputs, self._d_outs, retain_graph=True)

    def flat_inputs(self) -> Inputs:
        q, k, v = (_in_a_row(*self.inputs[index::3]) for index in range(3))
        return Inputs(q, k, v, _in_a_row(*self._d_outs))

    @torch.no_grad()
    def _lse(self, flat: Inputs) -> Tensor:
        """`joint_attention` returns none, so this makes calls of its own. The check samples it too."""
        q, k, v, *text = self.inputs
        options = dict(self._options, extra_k=text[1], extra_v=text[2]) if text else self._options
        _, lse = tilesieve.neighborhood_attention(q, k, v, self._case.window, return_lse=True, **options)
        lse = lse.flatten(2)
        if text:
            lse = torch.cat([lse, tilesieve.attention(text[0], flat.k, flat.v, return_lse=True)[1]], -1)
        return torch.unsqueeze(lse.mT, -1)

    def results(self) -> tuple[Inputs, Outputs]:
        """Run both passes, and lay everything out as the check takes it."""
        outs, flat = self.forward(), self.flat_inputs()
        gradients = self.backward(outs)
        d_qkv = (_in_a_row(*gradients[index::3]) for index in range(3))
        return flat, Outputs(_in_a_row(*outs), self._lse(flat), *d_qkv)
