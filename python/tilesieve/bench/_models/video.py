"""The forward pass of a video diffusion transformer's block, with neighborhood attention."""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm, linear, scaled_dot_product_attention, silu

import tilesieve
from tilesieve.bench._attention.contenders import Attend
from tilesieve.bench._models import parts, tiled_flex
from tilesieve.bench._models.cases import UNCOMPILED, VideoCase
from tilesieve.bench._models.workload import Compile, Contender, as_written
from tilesieve.bench._results import OURS

_SAMPLES = 256


def _modulated(h: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return layer_norm(h, h.shape[-1:], eps=parts.EPS) * (1 + scale) + shift


class _Block(nn.Module):
    def __init__(self, case: VideoCase, draw: parts.Draw) -> None:
        super().__init__()
        self.modulation = draw.matrix(6 * case.hidden, case.hidden)
        self.projections = parts.Projections(case, draw, normed_heads=True)
        self.up, self.down = draw.matrix(case.inner, case.hidden), draw.matrix(case.hidden, case.inner)

    def forward(self, h: Tensor, time: Tensor, rotation: Tensor, attend: Attend) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = linear(silu(time), self.modulation).chunk(6, -1)
        q, k, v = self.projections.before(_modulated(h, shift, scale), rotation)
        h = h + gate * self.projections.after(attend(q, k, v))
        inner = gelu(linear(_modulated(h, mlp_shift, mlp_scale), self.up), approximate="tanh")
        return h + mlp_gate * linear(inner, self.down)


class Video:
    def __init__(self, case: VideoCase) -> None:
        draw, self._case = parts.Draw(case), case
        self._block = _Block(case, draw).requires_grad_(False)
        self._x = draw.normal(case.batch, case.tokens, case.hidden)
        self._time, self._rotation = draw.normal(case.batch, 1, case.hidden), draw.rotation(case.tokens)
        self._every = torch.arange(case.tokens, device=case.device)
        self._sample = torch.linspace(0, case.tokens - 1, _SAMPLES).round().long().to(case.device)

    def _masked(self, queries: Tensor) -> Attend:
        """The other queries get zeros, which reach no other token."""
        mask = self._case.attention.visible(queries[:, None], self._every)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            asked, k, v = (x.transpose(1, 2) for x in (q[:, queries], k, v))
            out = scaled_dot_product_attention(asked, k, v, mask)
            return torch.zeros_like(q).index_copy_(1, queries, out.transpose(1, 2))

        return attend

    def _arranged(self, attend: Attend, compile_layer: Compile, order: Tensor | None = None) -> Contender:
        """A model would reorder its tokens once for all its blocks, so that is not timed."""
        x, rotation, sample = self._x, self._rotation, self._sample
        if order is not None:
            x, rotation, sample = x[:, order], rotation[:, order], order.argsort()[sample]
        apply = compile_layer(_Block.forward)

        def step() -> Tensor:
            return apply(self._block, x, self._time, rotation, attend)

        def added() -> list[Tensor]:
            return [step()[:, sample].float() - x[:, sample]]

        return Contender(added, step, lambda: [*self._block.parameters(), x, rotation])

    def contender(self, name: str, compile_layer: Compile) -> Contender:
        window = self._case.attention
        grid, size, strides = window.grid, window.window, window.strides

        def ours(*qkv: Tensor) -> Tensor:
            q, k, v = (torch.unflatten(x, 1, grid) for x in qkv)
            return tilesieve.neighborhood_attention(q, k, v, size, stride=strides).flatten(1, 3)

        if name == "flex":
            blocks, order = tiled_flex.block_mask(window), tiled_flex.box_order(window)
            return self._arranged(lambda q, k, v: parts.flex(q, k, v, blocks), compile_layer, order)
        return self._arranged(
            ours if name in (OURS, UNCOMPILED) else self._masked(self._every), compile_layer
        )

    def reference(self) -> list[Tensor]:
        return self._arranged(self._masked(self._sample), as_written).results()

    def flops(self) -> int:
        case, block = self._case, self._block
        weights = parts.matrix_weights(block) - block.modulation.numel()
        return 2 * case.batch * case.tokens * weights + case.attention.flops()["forward"]

    def bytes(self) -> int:
        return sum(each.nbytes for each in self._block.parameters())
