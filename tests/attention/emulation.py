"""The arithmetic of a correct 16-bit GPU kernel, in PyTorch, to show that the tolerances admit one."""

import math

import torch

from attention.reference import heads_first, masked_scores


def _scores(q, k, visible, scale, softcap):
    scores = masked_scores(q.float(), k.float(), visible, scale, softcap)
    if softcap is None:
        return scores
    # A GPU's tanh keeps about as many bits as float16.
    mantissa, exponent = (scores / softcap).frexp()
    return softcap * torch.ldexp(mantissa.half().float(), exponent)


def forward(q, k, v, visible, *, sink, scale, softcap):
    scores = _scores(q, k, visible, scale, softcap)
    logits = (
        scores if sink is None else torch.cat([scores, sink.view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    )
    lse = logits.logsumexp(-1, keepdim=True)
    # The running maximum may lag, so even a row's largest weight is rounded.
    reference = scores.amax(-1, keepdim=True).nan_to_num(neginf=0) - 0.77
    out = (scores - reference).exp().to(q.dtype).float() @ heads_first(v.float(), q.shape[2])
    out = (out * (reference - lse).exp()).masked_fill((scores == -math.inf).all(-1, keepdim=True), 0)
    return out.transpose(1, 2).to(q.dtype), lse[..., 0]


def backward(q, k, v, visible, out, lse, d_out, d_lse, *, sink, scale, softcap):
    dtype, heads, kv_heads = q.dtype, q.shape[2], k.shape[2]
    scores = _scores(q, k, visible, scale, softcap)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    q, k, v, out, d_out = (heads_first(x.float(), heads) for x in (q, k, v, out, d_out))
    lse = lse.nan_to_num(neginf=0)[..., None]

    delta = (out * d_out).sum(-1, keepdim=True) - (0 if d_lse is None else d_lse[..., None])
    p = (scores - lse).exp()
    d_s = p * (d_out @ v.mT - delta)
    if softcap is not None:
        d_s *= 1 - (scores.nan_to_num(neginf=0) / softcap) ** 2
    p, d_s = p.to(dtype).float(), d_s.to(dtype).float()

    d_k, d_v = (x.unflatten(1, (kv_heads, -1)).sum(2) for x in (scale * (d_s.mT @ q), p.mT @ d_out))
    d_sink = None if sink is None else -((sink.view(-1, 1, 1) - lse).exp() * delta).sum((0, 2, 3))
    return *(x.transpose(1, 2).to(dtype) for x in (scale * (d_s @ k), d_k, d_v)), d_sink
