"""The layer in float64, for a sample of tokens."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from tilesieve._checkpoints.format import BLOCK
from tilesieve.bench._measure import worst_row_error
from tilesieve.bench._moe.cases import Tokens
from tilesieve.bench._moe.weights import Matrices, Weights

_SAMPLES = 256


def _quantized(rows: Tensor) -> Tensor:
    """Round to NVFP4 under a global scale of 1, with the format's own float32 steps."""
    blocks = rows.float().unflatten(-1, (-1, BLOCK))
    peaks = blocks.abs().amax(-1, keepdim=True)
    # Dividing by a Python number would multiply by its reciprocal on a GPU.
    scales = (peaks / peaks.new_tensor(6)).to(torch.float8_e4m3fn).float()
    codes = (blocks * scales.reciprocal()).nan_to_num(0).clamp(-6, 6)
    steps = torch.where(codes.abs() < 2, 0.5, torch.where(codes.abs() < 4, 1.0, 2.0))
    return torch.flatten((codes / steps).round() * steps * scales, -2)


def _product(rows: Tensor, matrices: Matrices, ids: Tensor, quantized: bool) -> Tensor:
    products = (_quantized(rows) if quantized else rows).double() @ matrices.dense.double().T
    return products.expand(*ids.shape, -1).gather(-1, matrices.orders[ids]).bfloat16()


class Reference:
    """Rounds to bfloat16 where the layer does, since that decides which codes the activations get."""

    def __init__(self, weights: Weights, tokens: Tokens, *, quantized: bool) -> None:
        count = len(tokens.x)
        self._sample = torch.linspace(0, count - 1, min(count, _SAMPLES)).round().long().to(tokens.x.device)
        x, ids, route_weights = (tensor[self._sample] for tensor in tokens)
        gate, up = _product(x[:, None], weights.gate_up, ids, quantized).chunk(2, -1)
        outs = _product(silu(gate) * up, weights.down, ids, quantized)
        self._expected = (outs.double() * route_weights[..., None]).sum(1)

    def error(self, out: Tensor) -> float:
        """Return the worst sampled row's; infinity if any element at all is not finite."""
        return worst_row_error(out[self._sample], self._expected) if out.isfinite().all() else torch.inf
