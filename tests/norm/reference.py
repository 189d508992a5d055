"""The norms' formulas in float64 with autograd's gradients, and how far from them a result may be.

No result can be closer than the exact one rounded to its dtype, PyTorch's included. Ours must be that close
in every element, but for the noise of the arithmetic. That is measured against the element's magnitude: what
it would be if none of its terms cancelled.
"""

import torch

NOISE = 128  # in epsilons of the arithmetic's type
SUMS = "d_weight", "d_bias", "d_scores"


def _normed(v, eps, cancelling):
    scale = (v.square().mean(-1, keepdim=True) + eps).rsqrt()
    # The only negative term in any gradient comes through the scale.
    return v * (scale if cancelling else 2 * scale.detach() - scale)


def _limited(v, clamp):
    return v if clamp is None else torch.where(v.abs() > clamp, v.detach().clamp(-clamp, clamp), v)


def _rms_norm(x, weight=1, *, eps, cancelling):
    return weight * _normed(x, eps, cancelling)


def _poly_norm(x, weight, bias, mul=None, scores=None, *, experts, eps, clamp, result_clamp, cancelling):
    """`experts` has each row's, or -1."""
    absent = experts[..., None] < 0
    weight, bias = (each[experts.clamp_min(0)] for each in (weight.view(-1, 3), bias.view(-1, 1)))
    x = _limited(x.masked_fill(absent, 0), clamp)
    out = bias + sum(weight[..., 3 - p, None] * _normed(x**p, eps, cancelling) for p in (1, 2, 3))
    if mul is not None:
        out = out * _limited(mul.masked_fill(absent, 0), clamp)
    if scores is not None:
        out = out * scores.view(absent.shape).masked_fill(absent, 0)
    return _limited(out, result_clamp).masked_fill(absent, 0)


def _evaluate(formula, inputs, d_out, d_sum, cancelling, **options):
    def widened(tensor):
        return tensor.detach().double() if cancelling else tensor.detach().double().abs()

    leaves = {
        name: widened(t).requires_grad_(d_out is not None) for name, t in inputs.items() if t is not None
    }
    out = formula(**leaves, cancelling=cancelling, **options)
    results = {"out": out.detach()}
    if d_out is not None:
        gradients = torch.autograd.grad(out, list(leaves.values()), widened(d_out))
        results |= {f"d_{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
        if d_sum is not None:
            results["d_x"] = results["d_x"] + widened(d_sum)
    return results


def rms_norm(x, weight, eps, *, residual=None, d_out=None, d_sum=None):
    """The exact results by name, and their magnitudes."""
    hidden = x if residual is None else x + residual  # rounded, as the norm must see it
    exact, magnitudes = (
        _evaluate(_rms_norm, {"x": hidden, "weight": weight}, d_out, d_sum, cancelling, eps=eps)
        for cancelling in (True, False)
    )
    if residual is not None:
        exact["sum"], magnitudes["sum"] = hidden.double(), 0
    return exact, magnitudes


def poly_norm(
    x, weight, bias, eps, *, mul=None, scores=None, experts=None, clamp=None, clamp_result=True, d_out=None
):
    """The exact results by name, and their magnitudes."""
    inputs = {"x": x, "weight": weight, "bias": bias, "mul": mul, "scores": scores}
    experts = x.new_zeros(x.shape[:-1], dtype=torch.int64) if experts is None else experts.view(x.shape[:-1])
    options = {"experts": experts, "eps": eps, "clamp": clamp}
    return (
        _evaluate(
            _poly_norm, inputs, d_out, None, True, result_clamp=clamp if clamp_result else None, **options
        ),
        _evaluate(_poly_norm, inputs, d_out, None, False, result_clamp=None, **options),
    )


def check(results, exact, magnitudes):
    for name, result in results.items():
        noise = NOISE * torch.finfo(torch.promote_types(result.dtype, torch.float32)).eps
        if name in SUMS:  # Their terms' errors cancel too, and a looser bound could hide a lost row.
            terms = exact["out"].numel() / max(result.numel(), 1)
            noise /= min(max(terms, 1) ** 0.5, 32)
        rounding = (exact[name].to(result.dtype).double() - exact[name]).abs()
        assert rounding.isfinite().all(), f"the exact {name} does not fit {result.dtype}"
        assert result.shape == exact[name].shape
        wrong = ~((result.double() - exact[name]).abs() <= rounding + noise * magnitudes[name])
        assert not wrong.any(), (
            f"{name} is wrong in {int(wrong.sum())} of {wrong.numel()} places. "
            f"At {wrong.nonzero()[:4].tolist()} it has {result[wrong][:4].tolist()} "
            f"for {exact[name][wrong][:4].tolist()}"
        )
