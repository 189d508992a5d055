"""Attention in plain PyTorch, and a row-by-row comparison with it. Nothing here uses Tilesieve.

Tensors are [batch, tokens, heads, size]. `visible` is None, or bool [batch or 1, mask heads, queries, keys].
Results travel as a dict with some of the keys out, lse, d_q, d_k, d_v, d_sink and d_bias.
A `bias` is [heads, entries]; `entries` is [queries, keys], and holds each pair's, or -1.
"""

import functools
import math

import torch

# A GPU multiplies float32 as three TF32 products, and truncates their sums.
GPU_FLOAT32_UNIT = 2.0**-20


def causal(queries, keys, device="cpu"):
    """`visible` for causal attention, aligned bottom-right."""
    return torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device).tril(keys - queries)


def attention(
    q,
    k,
    v,
    visible=None,
    *,
    scale=None,
    sink=None,
    softcap=None,
    bias=None,
    entries=None,
    dtype=torch.float64,
):
    """(out, lse), both differentiable, with every intermediate rounded to `dtype`."""
    scores = masked_scores(q.to(dtype), k.to(dtype), visible, scale, softcap, _cast(bias, dtype), entries)
    probabilities, lse = softmax(scores, sink)
    return _matmul(probabilities, heads_first(v.to(dtype), q.shape[2])).transpose(1, 2), lse


def differentiate(function, q, k, v, *, sink=None, d_out=None, d_lse=None, **more):
    """The results of `function(q, k, v, sink, **more) -> (out, lse)`, with gradients if there is a seed."""
    inputs = {"q": q, "k": k, "v": v, "sink": sink}
    backward = d_out is not None or d_lse is not None
    leaves = {
        name: x.detach().requires_grad_(backward) for name, x in (inputs | more).items() if x is not None
    }
    out, lse = function(*map(leaves.get, inputs), **{name: leaves.get(name) for name in more})
    results = {"out": out.detach(), "lse": lse.detach()}
    if backward:
        outputs, seeds = zip(
            *((y, d.to(y.dtype)) for y, d in [(out, d_out), (lse, d_lse)] if d is not None), strict=True
        )
        gradients = torch.autograd.grad(outputs, list(leaves.values()), seeds, materialize_grads=True)
        results.update(zip((f"d_{name}" for name in leaves), gradients, strict=True))
    return results


def evaluate(q, k, v, visible=None, *, sink=None, bias=None, d_out=None, d_lse=None, dtype, **options):
    """The results of `attention` in `dtype`."""

    def function(q, k, v, sink, bias):
        return attention(q, k, v, visible, sink=sink, bias=bias, dtype=dtype, **options)

    inputs = (x.to(dtype) for x in (q, k, v))
    return differentiate(
        function, *inputs, sink=_cast(sink, dtype), bias=_cast(bias, dtype), d_out=d_out, d_lse=d_lse
    )


def check(results, q, k, v, visible=None, **problem):
    """Asserts that each row of each result is close to float64. `problem` is as for `evaluate`.

    A row may err twice as much as plain PyTorch does in q's dtype. PyTorch is sometimes lucky in a row, so
    it may also err as much as rounding explains: see `_rounding_floors`.
    """
    parts = list(_by_kv_head(q, k, v, visible, **problem))
    exact_parts = [evaluate(**part, dtype=torch.float64) for part in parts]
    with torch.no_grad():
        floors = _joined(
            [_rounding_floors(exact, **part) for exact, part in zip(exact_parts, parts, strict=True)]
        )
    exact = _joined(exact_parts)

    @functools.cache
    def plain():
        return _joined([evaluate(**part, dtype=q.dtype) for part in parts])

    faults = []
    for name, result in results.items():
        actual = _as_rows(name, result.detach().double())
        assert actual.shape == exact[name].shape, f"{name} has the wrong shape, {tuple(result.shape)}"
        allowed = floors[name].norm(dim=-1)
        # Our LSE is wide, so PyTorch's is no yardstick for it.
        if name != "lse" and (_distance(actual, exact[name]) > allowed).any():
            allowed = allowed.maximum(2 * _distance(plain()[name], exact[name]).nan_to_num(0, 0))
        faults += describe_faults(name, actual, exact[name], allowed)
    assert not faults, "\n".join(["attention differs from float64:", *faults])


def _by_kv_head(q, k, v, visible, *, sink=None, bias=None, d_out=None, d_lse=None, **options):
    """The arguments of `evaluate` for one KV head at a time, which bounds its memory."""
    heads, group = q.shape[2], q.shape[2] // k.shape[2]
    for kv_head in range(k.shape[2]):
        own = slice(kv_head * group, (kv_head + 1) * group)
        own_visible = visible
        if visible is not None and visible.shape[1] > 1:
            own_visible = visible[:, [head * visible.shape[1] // heads for head in range(heads)[own]]]
        yield {
            "q": q[:, :, own],
            "k": k[:, :, kv_head, None],
            "v": v[:, :, kv_head, None],
            "visible": own_visible,
            "sink": None if sink is None else sink[own],
            "bias": None if bias is None else bias[own],
            "d_out": None if d_out is None else d_out[:, :, own],
            "d_lse": None if d_lse is None else d_lse[:, own],
            **options,
        }


def _joined(parts):
    """The KV heads' results side by side, each as float64 rows."""
    return {name: torch.cat([_as_rows(name, part[name].double()) for part in parts], 1) for name in parts[0]}


def heads_first(x, heads):
    """[batch, tokens, some heads, size] as [batch, heads, tokens, size]."""
    return x.transpose(1, 2).repeat_interleave(heads // x.shape[2], dim=1)


def masked_scores(q, k, visible, scale, softcap, bias=None, entries=None):
    """[batch, heads, queries, keys], with -inf where a pair is hidden."""
    heads = q.shape[2]
    scores = _matmul(heads_first(q, heads), heads_first(k, heads).mT) * _scale(q, scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + torch.nn.functional.pad(bias, (0, 1))[:, entries]
    if visible is None:
        return scores
    if visible.shape[1] > 1:
        visible = visible.repeat_interleave(heads // visible.shape[1], dim=1)
    return scores.masked_fill(~visible, -math.inf)


def softmax(scores, sink):
    """(probabilities, lse). A row with nothing in it has zeros and -inf, and no gradient."""
    extra = scores.new_full((1,), -math.inf) if sink is None else sink.to(scores.dtype)
    logits = torch.cat([scores, extra.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    empty = (logits == -math.inf).all(dim=-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    probabilities = logits.softmax(dim=-1)[..., :-1].masked_fill(empty, 0)
    return probabilities, logits.logsumexp(dim=-1).masked_fill(empty[..., 0], -math.inf)


def _matmul(a, b):
    """Sums in float32 at least and rounds once, as `@` does; but most CPUs are very slow at 16-bit `@`."""
    wide = torch.promote_types(a.dtype, torch.float32)
    return (a.to(wide) @ b.to(wide)).to(a.dtype)


def _scale(q, scale):
    return q.shape[-1] ** -0.5 if scale is None else scale


def _cast(x, dtype):
    return None if x is None else x.to(dtype)


def _rounding_floors(
    exact, q, k, v, visible, *, sink, bias, d_out, d_lse, scale=None, softcap=None, entries=None
):
    """How far rounding can move each element of the results of one KV head.

    The model is a tiled kernel that sums in a wide type, rounds the probabilities, the scores' gradients and
    its results to q's dtype, and takes delta from its rounded output. Independent errors add as squares. Each
    counts at its worst, which is over twice its standard deviation, and the sum gets a margin on top.
    """
    narrow = torch.finfo(q.dtype)
    unit = GPU_FLOAT32_UNIT if q.is_cuda and narrow.bits == 32 else narrow.eps / 2
    wide_unit = 2.0**-22 if narrow.bits == 16 else unit  # tensor cores truncate their float32 sums
    underflow = max(narrow.smallest_normal * unit, 1e-27)
    margin = 1.5

    scale, heads = _scale(q, scale), q.shape[2]
    scores = masked_scores(
        q.double(), k.double(), visible, scale, softcap, _cast(bias, torch.float64), entries
    )
    p, lse = softmax(scores, sink)
    seen = scores > -math.inf
    scores, lse = scores.nan_to_num(neginf=0), lse.nan_to_num(neginf=0)[..., None]
    q, k, v, out = (heads_first(x.double(), heads) for x in (q, k, v, exact["out"]))

    # An error in a score or in the LSE is a relative error in a probability.
    score_error = 4 * wide_unit * abs(scale) * _lengths(q) * _lengths(k).mT
    tanh_error = 2.0**-11 if softcap is not None and narrow.bits == 16 else 0  # as in a GPU's instruction
    score_error = score_error + (tanh_error + (0 if bias is None else 2 * wide_unit)) * scores.abs()
    lse_error = (p * score_error).sum(-1, keepdim=True) + 4 * wide_unit * (2 + lse.abs())
    relative_variance = unit**2 + score_error**2 + lse_error**2
    p_variance = relative_variance * p**2 + seen * underflow**2

    def finish(name, variance):
        """Adds the rounding of the result itself."""
        variance = variance.transpose(1, 2)
        if name in ("d_k", "d_v"):
            variance = variance.sum(2, keepdim=True)
        return margin * (variance + (unit * exact[name]) ** 2 + underflow**2).sqrt()

    floors = {"out": finish("out", p_variance @ v**2 + (lse_error * out) ** 2), "lse": 2 * lse_error[..., 0]}
    if d_out is None and d_lse is None:
        return floors

    d_out = torch.zeros_like(out) if d_out is None else heads_first(d_out.double(), heads)
    delta = (d_out * out).sum(-1, keepdim=True) - (0 if d_lse is None else d_lse.double()[..., None])
    # One error for a whole row, with no average over channels to tame it: hence twice the margin.
    delta_variance = ((2 * d_out * heads_first(floors["out"], heads) / margin) ** 2).sum(-1, keepdim=True)
    delta_variance += (2 * wide_unit * delta) ** 2
    # The slope of the cap, 1 - tanh^2, is known only as well as tanh is.
    slope, slope_error = 1, 0
    if softcap is not None:
        slope, slope_error = 1 - (scores / softcap) ** 2, 2 * (score_error / softcap + 4 * wide_unit)
    d_p = d_out @ v.mT - delta
    d_p_error = 2 * wide_unit * _lengths(d_out) * _lengths(v).mT
    d_s_variance = p_variance * (slope * d_p) ** 2 + p**2 * ((slope_error * d_p) ** 2 + d_p_error**2)
    if bias is not None:
        variance = d_s_variance + delta_variance * p**2 + seen * underflow**2
        floors["d_bias"] = _bias_floor(
            exact["d_bias"], bias.dtype, entries, variance, (wide_unit * p * d_p) ** 2, seen
        )
    d_s_variance = scale**2 * d_s_variance + seen * (max(1, abs(scale)) * underflow) ** 2
    weights = scale * p * slope  # of delta in the scores' gradients

    floors["d_q"] = finish("d_q", d_s_variance @ k**2 + delta_variance * (weights @ k) ** 2)
    floors["d_k"] = finish("d_k", (d_s_variance + delta_variance * weights**2).mT @ q**2)
    floors["d_v"] = finish("d_v", p_variance.mT @ d_out**2)
    if sink is not None:
        share = (sink.double().view(1, -1, 1, 1) - lse).exp()
        variance = (share**2 * (delta_variance + (4 * lse_error * delta) ** 2)).sum((0, 2, 3))
        own_rounding = max(torch.finfo(sink.dtype).eps, 16 * wide_unit) * exact["d_sink"].abs()
        floors["d_sink"] = margin * variance.sqrt() + own_rounding + torch.finfo(sink.dtype).smallest_normal
    return floors


def _bias_floor(exact, dtype, entries, variance, sum_variance, seen):
    """An entry is a row of its own, with no average over channels to tame it: hence a wide margin."""

    def by_entry(pairs):
        sums = pairs.new_zeros(exact.shape[0], exact.shape[1] + 1)
        return sums.index_add_(1, entries.flatten() + 1, pairs.sum(0).flatten(1))[:, 1:]

    # Terms may be added one at a time, each to a sum as large as all of them together.
    variance = by_entry(variance) + by_entry(seen.double()) * by_entry(sum_variance)
    return 3 * variance.sqrt() + torch.finfo(dtype).eps * exact.abs() + torch.finfo(dtype).smallest_normal


def _lengths(x):
    return x.norm(dim=-1, keepdim=True)


def _as_rows(name, x):
    """[batch, heads, rows, channels]."""
    if name in ("d_sink", "d_bias"):
        return x.reshape(1, len(x), -1, 1)
    return x[..., None] if name == "lse" else x.transpose(1, 2)


def _distance(actual, exact):
    """Of each row. Equal infinities agree."""
    return (actual - exact).masked_fill(actual == exact, 0).norm(dim=-1)


def describe_faults(name, actual, exact, allowed):
    error = _distance(actual, exact)
    wrong = ~(error <= allowed)
    if not wrong.any():
        return []
    actual, exact, allowed, error, wrong = (x.cpu() for x in (actual, exact, allowed, error, wrong))
    not_finite = int((~error.isfinite()).sum())
    heads = wrong.any(-1).nonzero().tolist()
    lines = [
        f"{name}: {int(wrong.sum())} of {wrong.numel()} rows in {len(heads)} heads, {not_finite} not finite"
    ]
    for batch, head in heads[:4]:
        where = batch, head
        row = int((error[where] / allowed[where]).nan_to_num(math.inf).masked_fill(~wrong[where], 0).argmax())
        worst = batch, head, row
        off = ~((actual[worst] - exact[worst]).abs() <= allowed[worst] / math.sqrt(actual.shape[-1]))
        channel = int(off.int().argmax())
        lines.append(
            f"  batch {batch} head {head} rows {_runs(wrong[where])}; row {row} errs {error[worst]:.3g}"
            f" (allowed {allowed[worst]:.3g}, norm {exact[worst].norm():.3g}) in channels {_runs(off)};"
            f" channel {channel} is {actual[worst][channel]:.6g}, not {exact[worst][channel]:.6g}"
        )
    return lines


def _runs(flags, limit=8):
    """Such as '0-63, 65'."""
    edges = torch.nn.functional.pad(flags.int(), (1, 1)).diff().nonzero().view(-1, 2).tolist()
    runs = [str(begin) if end == begin + 1 else f"{begin}-{end - 1}" for begin, end in edges]
    return ", ".join(runs[:limit]) + (f" and {len(runs) - limit} more runs" if len(runs) > limit else "")
