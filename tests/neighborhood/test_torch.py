"""The operators as citizens of PyTorch."""

import contextlib
import warnings

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import tilesieve.torch
from attention.harness import deterministic_algorithms
from attention.test_torch import Calls
from neighborhood.harness import GridData, JointData
from neighborhood.windows import Grid

FORWARD = torch.ops.tilesieve.neighborhood_attention.default
BACKWARD = torch.ops.tilesieve.neighborhood_attention_backward.default
PRODUCT = torch.ops.tilesieve.window_product.default

GRID = Grid((7, 9), (3, 4), stride=(1, 2), dilation=(2, 1), causal=(True, False))
WINDOWS = [list(each) for each in GRID.options.values()]
# Unlike each other and the other sizes, which torch.compile would take to be tied.
SHAPES = [(11, 9), (10, 17), (21, 6)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def with_everything(device, grid=GRID, extra=5, **shape):
    data = GridData(device, grid, **{"batch": 3, "heads": 4, "kv_heads": 2, **shape})
    return data.with_bias().with_key_mask().with_extra_keys(extra, masked=True).with_d_lse()


def compiled_once(function):
    """Yields it with each of some grids. One graph must serve them all."""
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, shape in enumerate(SHAPES):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            yield compiled, Grid(shape, **GRID.options)


@pytest.mark.parametrize("everything", [False, True])
def test_opcheck(device, everything):
    data = with_everything(device) if everything else GridData(device, GRID)
    if everything:
        data.extra_mask[:, 0] = True  # opcheck cannot compare gradients through an lse of -inf
    q, k, v, d_out, key_mask = map(data.on_grid, (data.q, data.k, data.v, data.d_out, data.key_mask))
    inputs = (
        q,
        k,
        v,
        data.bias,
        data.extra_k,
        data.extra_v,
        key_mask,
        data.extra_mask,
        *[None] * 3,
        *WINDOWS,
        None,
    )
    d_lse = data.d_lse.unflatten(2, GRID.shape) if everything else None
    # A GPU adds the bias's gradient up in no fixed order.
    tolerance = {"rtol": 1e-2, "atol": 1e-3} if device == "cuda" else {}
    torch.library.opcheck(BACKWARD, (*FORWARD(*inputs), d_out, d_lse, everything, *inputs), **tolerance)
    for leaf in inputs[: 6 if everything else 3]:
        leaf.requires_grad_()
    torch.library.opcheck(FORWARD, inputs, **tolerance)


@pytest.mark.parametrize(("target", "heads_first"), [(0, True), (1, False), (2, True)])
def test_opcheck_of_the_unfused_products(device, target, heads_first):
    data = GridData(device, GRID, batch=2, heads=3)
    operands = [data.on_grid(x).requires_grad_() for x in (data.q, data.k, data.randn(2, GRID.tokens, 3, 12))]
    operands[target] = None
    torch.library.opcheck(PRODUCT, (*operands, heads_first, 0.0, *WINDOWS))


def test_compile_with_dynamic_sizes(device):
    with contextlib.closing(compiled_once(tilesieve.neighborhood_attention)) as runs:
        for compiled, grid in runs:
            data = with_everything(device, grid, extra=grid.tokens // 5)
            data.compare(data.differentiate(data.attention(compiled)))


def test_compile_joint_attention_with_dynamic_sizes(device):
    with contextlib.closing(compiled_once(tilesieve.joint_attention)) as runs:
        for compiled, grid in runs:
            data = JointData(device, grid, grid.tokens // 5, [11, 2, 0], batch=3, heads=4, size=32)
            data.compare(data.differentiate(data.attention(compiled)))


def unfused(q, k, v, bias, **windows):
    weights = tilesieve.neighborhood_scores(q * q.shape[-1] ** -0.5, k, **windows, bias=bias).softmax(-1)
    return tilesieve.neighborhood_sum(weights, v, **windows)


def check_unfused(data, function):
    def with_no_lse(q, k, v, _sink, bias, **_):
        return function(*map(data.on_grid, (q, k, v)), bias, **data.grid.options).flatten(1, -3), q.new_zeros(
            ()
        )

    results = data.differentiate(with_no_lse)
    del results["lse"]
    data.compare(results)


def test_compile_the_unfused_operators_with_dynamic_sizes(device):
    with contextlib.closing(compiled_once(unfused)) as runs:
        for compiled, grid in runs:
            check_unfused(
                GridData(device, grid, batch=3, heads=2, size=16, dtype=torch.float32).with_bias(), compiled
            )


@pytest.mark.gpu
def test_inductor():
    data = with_everything("cuda")
    data.compare(data.differentiate(torch.compile(data.attention(), fullgraph=True)))


def test_meta_tensors_give_shapes():
    q, v = (torch.empty(2, 5, 6, 4, size, device="meta").half() for size in (8, 3))
    out, lse = tilesieve.neighborhood_attention(q, q, v, 3, return_lse=True)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == (v.shape, q.dtype, (2, 4, 5, 6), torch.float32)
    assert tilesieve.neighborhood_scores(q, q, (3, 4)).shape == (2, 5, 6, 4, 12)


def test_autocast(device):
    data, mixed = (with_everything(device, dtype=torch.bfloat16) for _ in range(2))
    mixed.q, mixed.extra_k = data.q.float(), data.extra_k.float()
    with torch.autocast(device, torch.bfloat16):
        results = mixed.differentiate(mixed.attention())
    assert {name for name, x in results.items() if x.dtype == torch.float32} == {
        "lse",
        "d_q",
        "d_extra_k",
        "d_bias",
    }
    data.compare(results)


def test_autocast_of_the_other_operators(device):
    x, bias = torch.ones(1, 9, 1, 32, device=device), torch.ones(1, 5, device=device)
    with torch.autocast(device, torch.bfloat16):
        results = [
            tilesieve.neighborhood_scores(x, x.bfloat16(), 3, bias=bias),
            tilesieve.neighborhood_sum(x[..., :3], x, 3),
            *tilesieve.joint_attention(x, x, x, x, x, x, 3),
        ]
    assert [each.dtype for each in results] == 4 * [torch.bfloat16]


def test_activation_checkpointing(device):
    def layer(*tensors, **more):
        return checkpoint(data.attention(), *tensors, use_reentrant=False, **more)

    data = with_everything(device)
    data.compare(data.differentiate(layer))


def test_inference_mode(device):
    data = GridData(device, GRID, size=16, dtype=torch.float32).with_bias()
    with torch.inference_mode():
        q, k, v = (data.on_grid(x.clone()) for x in (data.q, data.k, data.v))
        outs = (
            tilesieve.neighborhood_attention(q, k, v, **GRID.options, bias=data.bias),
            unfused(q, k, v, data.bias, **GRID.options),
        )
    for out in outs:
        data.compare({"out": out.flatten(1, 2)})


def test_a_frozen_bias_costs_no_gradient(device):
    data = GridData(device, GRID).with_bias()
    x = data.on_grid(data.q).requires_grad_()
    with Calls(BACKWARD) as calls:
        tilesieve.neighborhood_attention(x, x, x, **GRID.options, bias=data.bias).sum().backward()
    [(_, _, _, d_lse, bias_gradient, *_)] = calls.arguments
    assert d_lse is None
    assert not bias_gradient


def test_slices_of_packed_qkv_are_not_copied():
    packed = torch.zeros(2, 20 + GRID.tokens, 3, 2, 8, requires_grad=True)
    q, k, v = packed[:, 20:].unflatten(1, GRID.shape).unbind(-3)
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as trace:
        out = tilesieve.neighborhood_attention(q, k, v, 3)
        torch.autograd.grad(out, (q, k, v), out.detach())
    names = {event.name for event in trace.events()}
    assert "tilesieve::neighborhood_attention_backward" in names
    assert "aten::copy_" not in names


@pytest.mark.parametrize("grid", [GRID, Grid((20, 22), 15)], ids=str)
def test_deterministic_algorithms(device, grid):
    data = GridData(device, grid, batch=2, heads=4, kv_heads=2, size=128).with_extra_keys(9)
    with deterministic_algorithms(), warnings.catch_warnings():
        warnings.simplefilter("error")
        first, second = (data.differentiate(data.attention()) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    data.compare(first)


@pytest.mark.gpu
def test_a_deterministic_bias_gradient_is_refused_on_the_gpu_or_warns():
    data = GridData("cuda", GRID).with_bias()
    with deterministic_algorithms(), pytest.raises(NotImplementedError, match="deterministic"):
        data.differentiate(data.attention())
    with deterministic_algorithms(warn_only=True), pytest.warns(UserWarning, match="deterministic"):
        results = data.differentiate(data.attention())
    data.compare(results)
