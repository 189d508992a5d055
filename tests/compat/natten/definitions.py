"""NATTEN's operators written out over dense masks, and a comparison of both passes."""

import torch

from neighborhood.windows import Grid


def window_mask(grid, window, stride=1, dilation=1, causal=False):
    """[queries, keys] in row-major order, true where they meet."""
    options = (tuple(x) if isinstance(x, list) else x for x in (window, stride, dilation, causal))
    return Grid(grid, *options).entries() >= 0


def bias_of_pairs(rpb, grid, dilation=1, stride=1):
    """[heads, queries, keys]; arbitrary where the pair does not meet."""
    window = tuple((entries + 1) // 2 for entries in rpb.shape[1:])
    return rpb.flatten(1)[:, Grid(grid, window, stride, dilation).entries()]


def attend(q, k, v, visible, scale=None, bias=0):
    """Tensors are [batch, *any grid, heads, size]. Returns the output and the LSE, with heads last."""
    rows, k, v = (x.flatten(1, -3).transpose(1, 2) for x in (q, k, v))
    k, v = (x.repeat_interleave(rows.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (rows @ k.mT * (scale or q.shape[-1] ** -0.5) + bias).masked_fill(~visible, -torch.inf)
    out, lse = scores.softmax(-1) @ v, scores.logsumexp(-1)
    return out.transpose(1, 2).unflatten(1, q.shape[1:-2]), lse.mT.unflatten(1, q.shape[1:-2])


def normal(*shapes, device="cpu"):
    """In float32, which on a GPU takes the warp-level kernels."""
    torch.manual_seed(0)
    return [torch.randn(shape).to(device).requires_grad_() for shape in shapes]


def assert_same_passes(ours, definition, inputs, tolerance=1e-4):
    """`definition` runs in float64 on the CPU. Each returns a tensor or a tuple of them."""
    exact_inputs = [x.detach().cpu().double().requires_grad_() for x in inputs]
    passes = []
    for function, tensors in (ours, inputs), (definition, exact_inputs):
        results = function(*tensors)
        results = results if isinstance(results, tuple) else (results,)
        generator = torch.Generator().manual_seed(1)
        upstream = [torch.randn(x.shape, generator=generator).to(x) for x in results]
        passes.append(
            [x.cpu().double() for x in (*results, *torch.autograd.grad(results, tensors, upstream))]
        )
    torch.testing.assert_close(*passes, atol=tolerance, rtol=tolerance)
