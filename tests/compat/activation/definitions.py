"""The package's functions, written out in float64, and their comparison with ours."""

import torch

EPS = 0.05  # large enough to show if it were dropped


def unit(v, eps):
    return v / (v.square().mean(-1, keepdim=True) + eps).sqrt()


def rms_norm(x, weight, eps=1e-6):
    return weight * unit(x, eps)


def fused_add_rms_norm(x, residual, weight, eps=1e-6):
    return rms_norm(x + residual, weight, eps), x + residual


def poly_norm(x, weight, bias, eps=1e-6):
    cube, square, linear = weight.split(1, dim=-1)
    return cube * unit(x**3, eps) + square * unit(x**2, eps) + linear * unit(x, eps) + bias


def fused_mul_poly_norm(x, mul, weight, bias, eps=1e-6):
    return poly_norm(x, weight, bias, eps) * mul


def by_expert(x, mul, weight, bias, experts, eps=1e-6, scores=None, clamp=None):
    """`experts` has one for each row. Rows whose expert is negative give zeros."""

    def limit(v):
        return v if clamp is None else v.clamp(-clamp, clamp)

    experts = torch.tensor(experts)
    y = fused_mul_poly_norm(limit(x), limit(mul), weight[experts], bias[experts], eps)
    return limit(y if scores is None else y * scores.view(-1, 1)) * (experts >= 0)[:, None]


def normal(*shapes, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def exact(tensors):
    return [x.detach().cpu().double() for x in tensors]


def passes(function, inputs, d_outs):
    """The results, and then the gradient of each input."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    return [*results, *torch.autograd.grad(results, inputs, list(d_outs)[: len(results)])]


def assert_rows_close(given, true):
    for ours, theirs in zip(given, true, strict=True):
        assert ours.shape == theirs.shape
        tolerance = 1e-4 if ours.dtype == torch.float32 else 4 * torch.finfo(ours.dtype).eps
        errors = (ours.detach().cpu().double() - theirs).norm(dim=-1)
        assert (errors <= tolerance * (theirs.norm(dim=-1) + 0.1)).all()


def assert_same_passes(function, definition, inputs):
    x = inputs[0]
    d_outs = [each.flip(-1) for each in normal(x.shape, x.shape, device=x.device, dtype=x.dtype)]
    given = passes(function, inputs, d_outs)
    assert given[0].dtype == x.dtype
    assert_rows_close(given, passes(definition, exact(inputs), exact(d_outs)))
