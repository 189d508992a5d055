"""Runs one piece of code in both frameworks. PyTorch's front end is held to float64 by the other tests."""

import numpy as np
import pytest
import torch

import tilesieve

paddle = pytest.importorskip("paddle")
ours = pytest.importorskip("tilesieve.paddle")


def normal(*shape, dtype=torch.float64):
    return torch.randn(shape).to(dtype)


def to_paddle(x):
    if not isinstance(x, torch.Tensor):
        return x
    source = x.double() if x.is_floating_point() else x
    values = paddle.to_tensor(source.detach().numpy())
    return values.astype(str(x.dtype).removeprefix("torch."))


def values(x):
    x = x.detach()
    if "float" in str(x.dtype):
        x = (
            x.double()
            if isinstance(x, torch.Tensor)
            else x.astype("float32" if "8" in str(x.dtype) else "float64")
        )
    return x.numpy()


def assert_same(got, expected, tolerance=0):
    assert isinstance(got, paddle.Tensor)
    assert str(got.dtype).replace("paddle", "torch") == str(expected.dtype)
    assert list(got.shape) == list(expected.shape)
    np.testing.assert_allclose(values(got), values(expected), rtol=tolerance, atol=tolerance)


def learning(x):
    x.stop_gradient = False
    return x


def _listed(results):
    return list(results) if isinstance(results, (tuple, list)) else [results]


def assert_twins(code, *inputs, frozen=(), used=None, tolerance=0):
    """`code` takes a front end and the inputs. Only the results at `used` get a gradient; by default, all."""
    theirs = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
    mine = [to_paddle(x) for x in inputs]
    leaves = [
        index
        for index, x in enumerate(inputs)
        if isinstance(x, torch.Tensor) and x.is_floating_point() and index not in frozen
    ]
    for index in leaves:
        theirs[index].requires_grad_()
        learning(mine[index])

    expected, got = _listed(code(tilesieve, *theirs)), _listed(code(ours, *mine))
    for a, b in zip(got, expected, strict=True):
        assert_same(a, b, tolerance)
        assert a.stop_gradient != b.requires_grad
    used = [i for i, x in enumerate(expected) if x.requires_grad] if used is None else used
    if not used:
        return
    incoming = [normal(*expected[i].shape, dtype=expected[i].dtype) for i in used]
    torch.autograd.backward([expected[i] for i in used], incoming)
    paddle.autograd.backward([got[i] for i in used], [to_paddle(x) for x in incoming])
    for index in leaves:
        if theirs[index].grad is None:
            assert mine[index].grad is None
        else:
            assert_same(mine[index].grad, theirs[index].grad, tolerance)
