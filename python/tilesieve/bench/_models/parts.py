"""What the models' layers have in common. Activations are [batch, tokens, ...]."""

import zlib
from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

import tilesieve
from tilesieve.bench._attention.contenders import Attend
from tilesieve.bench._models.cases import Case

EPS = 1e-6
# The scores' deviation. At 1, thousands of values would average to nothing, and so would any fault.
_SHARPNESS = 2.5
BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "eager": SDPBackend.FLASH_ATTENTION,
}


class Draw:
    """Normal data on a case's device, seeded by its name."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self.generator = torch.Generator(case.device).manual_seed(zlib.crc32(case.name.encode()))

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self._case.dtype, device=self._case.device, generator=self.generator)

    def matrix(self, rows: int, columns: int) -> nn.Parameter:
        return nn.Parameter(self.normal(rows, columns).mul_(columns**-0.5))

    def gain(self, width: int, mean: float = 1) -> nn.Parameter:
        return nn.Parameter(self.normal(width).mul_(0.1).add_(mean))

    def rotation(self, tokens: int) -> Tensor:
        """Return rotary embedding's cosines and sines: [2, tokens, 1, half a head]."""
        angles = self.normal(tokens, 1, self._case.head_size // 2).float()
        return torch.stack([angles.cos(), angles.sin()])


class Operators(NamedTuple):
    """Where the arrangements of a language model differ."""

    attend: Attend
    norm: Callable[[Tensor, Tensor], Tensor]
    add_norm: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def stock_norm(x: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(x, weight.shape, weight, EPS)


def _stock_add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    h = x + residual
    return stock_norm(h, weight), h


def with_stock_norms(attend: Attend) -> Operators:
    return Operators(attend, stock_norm, _stock_add_norm)


def with_our_norms(attend: Attend) -> Operators:
    return Operators(
        attend,
        lambda x, weight: tilesieve.rms_norm(x, weight, EPS),
        lambda x, residual, weight: tilesieve.add_rms_norm(x, residual, weight, EPS),
    )


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    """PyTorch's attention, held to one back end, with tokens before heads."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)


def flex(q: Tensor, k: Tensor, v: Tensor, blocks: BlockMask) -> Tensor:
    """FlexAttention, with tokens before heads."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = flex_attention(q, k, v, block_mask=blocks, enable_gqa=q.shape[1] != k.shape[1])
    return cast(Tensor, out).transpose(1, 2)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return silu(gate) * up


def _rotated(x: Tensor, rotation: Tensor) -> Tensor:
    (first, second), (cos, sin) = x.chunk(2, -1), rotation.unbind()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Projections(nn.Module):
    """What comes before and after attention."""

    def __init__(self, case: Case, draw: Draw, *, normed_heads: bool) -> None:
        super().__init__()
        self._heads, self._size = [case.heads, case.kv_heads, case.kv_heads], case.head_size
        self.qkv = draw.matrix(sum(self._heads) * case.head_size, case.hidden)
        self.out = draw.matrix(case.hidden, case.heads * case.head_size)
        self.q_gain = draw.gain(case.head_size, _SHARPNESS) if normed_heads else None
        self.k_gain = draw.gain(case.head_size) if normed_heads else None

    def before(self, x: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = torch.split(torch.unflatten(linear(x, self.qkv), -1, (-1, self._size)), self._heads, -2)
        if self.q_gain is not None and self.k_gain is not None:
            q, k = stock_norm(q, self.q_gain), stock_norm(k, self.k_gain)  # these fuse with the rotation
        return _rotated(q, rotation), _rotated(k, rotation), v

    def after(self, attended: Tensor) -> Tensor:
        return linear(attended.flatten(-2), self.out)


def matrix_weights(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters() if each.ndim == 2)
