"""Quantised operands, and a row-by-row comparison of FP8 attention with float64."""

import math
from typing import NamedTuple

import torch

from attention import reference
from tilesieve._native import library

E4M3 = torch.float8_e4m3fn
BF16_UNIT = 2.0**-8


class Quantized(NamedTuple):
    values: torch.Tensor  # [batch, tokens, heads, size]
    descale: torch.Tensor  # [batch, heads]

    @classmethod
    def of(cls, x, generator):
        """Each head gets a factor of its own, and reaches far up the format's range."""
        descale = 2 ** (-6 + 3 * torch.rand(len(x), x.shape[2], generator=generator)).to(x.device)
        return cls((x.float() / descale[:, None, :, None]).clamp(-448, 448).to(E4M3), descale)

    def exact(self):
        return self.values.double() * self.descale[:, None, :, None]


def quantized(data):
    return [Quantized.of(x, data.generator) for x in (data.q, data.k, data.v)]


def multiplies_in_e4m3(out):
    return out.is_cuda and torch.cuda.get_device_capability() == (9, 0) and not library().warp_level_forced()


def check(out, lse, q, k, v, visible=None, *, scale=None, sink=None, softcap=None, **bias):
    """q, k and v are dequantised. As in `reference`, independent errors add as squares, each at its worst.

    A back end either rounds those operands to bfloat16, or multiplies in e4m3: it then rounds the softmax's
    weights to that, and sums a score in about 14 bits.
    """
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    weight_unit, underflow = (2.0**-4, 2.0**-10) if multiplies_in_e4m3(out) else (2 * BF16_UNIT, 0)

    scores = reference.masked_scores(q, k, visible, scale, softcap, **bias)
    p, exact_lse = reference.softmax(scores, sink)
    q, k, v = (reference.heads_first(x, q.shape[2]) for x in (q, k, v))
    exact = p @ v

    score_error = BF16_UNIT * (2 * q**2 @ (k**2).mT).sqrt() + 2.0**-11 * q.abs() @ k.abs().mT
    score_error *= q.shape[-1] ** -0.5 if scale is None else abs(scale)
    lse_error = (p * score_error).sum(-1, keepdim=True) + 1e-5
    p_variance = (weight_unit**2 + score_error**2) * p**2
    p_variance += (scores > -math.inf) * (underflow * p.amax(-1, keepdim=True)) ** 2
    allowed = 1.5 * (p_variance @ v**2 + 2 * (BF16_UNIT * exact) ** 2).sum(-1).sqrt()

    faults = [
        *reference.describe_faults("out", out.transpose(1, 2).double(), exact, allowed),
        *reference.describe_faults(
            "lse", lse[..., None].double(), exact_lse[..., None], 2 * lse_error[..., 0]
        ),
    ]
    assert not faults, "\n".join(["FP8 attention differs from float64:", *faults])
