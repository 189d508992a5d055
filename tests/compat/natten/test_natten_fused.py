import inspect
import math
import pickle

import pytest
import torch

from compat.natten.definitions import assert_same_passes, attend, bias_of_pairs, normal, window_mask
from tilesieve.compat import natten

SIZE = 32
BY_AXES = {1: natten.na1d, 2: natten.na2d, 3: natten.na3d}


def qkv(*grid, device="cpu"):
    return normal(*[(2, *grid, 2, SIZE)] * 3, device=device)


@pytest.mark.parametrize(
    ("grid", "window", "stride", "dilation", "causal"),
    [
        ((19,), 4, 3, 2, True),
        ((9, 8), (4, 3), (2, 1), (1, 2), False),
        ((5, 6, 7), [2, 3, 3], 2, [1, 2, 1], [True, False, False]),
        ((4, 5), (4, 5), 1, 1, False),
    ],
)
def test_positional_arguments_are_in_nattens_order(device, grid, window, stride, dilation, causal):
    visible = window_mask(grid, window, stride, dilation, causal)
    assert_same_passes(
        lambda *x: BY_AXES[len(grid)](*x, window, stride, dilation, causal, 0.3, return_lse=True),
        lambda *x: attend(*x, visible, 0.3),
        qkv(*grid, device=device),
    )


def test_additional_keys_share_the_softmax_under_grouped_heads_and_another_value_size():
    shapes = [(2, 5, 6, 4, 12), (2, 5, 6, 2, 12), (2, 5, 6, 2, 7), (2, 3, 2, 12), (2, 3, 2, 7)]
    visible = torch.cat([window_mask((5, 6), 3, causal=True), torch.ones(30, 3, dtype=torch.bool)], 1)

    def ours(q, k, v, more_k, more_v):
        return natten.na2d(q, k, v, 3, 1, 1, True, None, more_k, more_v, return_lse=True)

    def definition(q, k, v, more_k, more_v):
        k, v = torch.cat([k.flatten(1, 2), more_k], 1), torch.cat([v.flatten(1, 2), more_v], 1)
        return attend(q, k, v, visible)

    assert_same_passes(ours, definition, normal(*shapes))


def test_rpb_is_added_unscaled_and_trains(device):
    assert_same_passes(
        lambda q, k, v, rpb: natten.na2d(q, k, v, kernel_size=3, dilation=2, rpb=rpb),
        lambda q, k, v, rpb: attend(
            q, k, v, window_mask((6, 7), 3, 1, 2), None, bias_of_pairs(rpb, (6, 7), 2)
        )[0],
        normal(*[(2, 6, 7, 2, SIZE)] * 3, (2, 5, 5), device=device),
    )


def test_gradients_flow_through_the_share_of_the_additional_keys():
    q, k, v = (torch.zeros(1, 4, 1, 8, requires_grad=True) for _ in "qkv")
    ones = torch.ones(1, 2, 1, 8)
    out, lse = natten.na1d(q, k, v, 2, scale=1, additional_keys=ones, additional_values=ones, return_lse=True)
    out.sum().backward()
    for actual, expected in (out, 0.5), (lse, math.log(4)), (q.grad, 2):
        torch.testing.assert_close(actual, torch.full_like(actual, expected))


@pytest.mark.parametrize("size", [12, 16])
def test_small_heads_have_a_back_end(size):
    zeros = torch.zeros(1, 8, 1, size)
    out = natten.na1d(zeros, zeros, zeros + torch.arange(8.0)[:, None, None], 3)
    torch.testing.assert_close(out, zeros + torch.tensor([1, 1, 2, 3, 4, 5, 6, 6])[:, None, None])


@pytest.mark.parametrize(("size", "value_size"), [(72, 72), (80, 48), (256, 256), (520, 520)])
def test_deterministic_training_at_any_head_size(device, size, value_size):
    shapes = [(1, 20, 20, 2, size)] * 2 + [(1, 20, 20, 2, value_size)]
    inputs = [x.detach().bfloat16().requires_grad_() for x in normal(*shapes, device=device)]
    torch.use_deterministic_algorithms(True)
    try:
        out = natten.na2d(*inputs, 17, backend="hopper-fna")
        first, second = (torch.autograd.grad(out, inputs, out, retain_graph=True) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))

    exact = [x.detach().cpu().double().requires_grad_() for x in inputs]
    expected, _ = attend(*exact, window_mask((20, 20), 17))
    for ours, right in zip(first, torch.autograd.grad(expected, exact, expected), strict=True):
        assert (ours.cpu() - right).norm() < 2e-2 * right.norm()


def test_float64_passes_gradcheck_and_a_second_derivative_raises():
    inputs = [x.double() for x in normal(*[(2, 3, 3, 1, 4)] * 3)]
    assert torch.autograd.gradcheck(lambda *x: natten.na2d(*x, 3, scale=1), inputs, fast_mode=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.gradgradcheck(lambda *x: natten.na2d(*x, 3, scale=1), inputs, fast_mode=True)


def test_none_and_a_scale_of_zero_select_the_defaults():
    inputs = qkv(9)
    assert torch.equal(
        natten.na1d(*inputs, 3, None, None, None, 0), natten.na1d(*inputs, 3, scale=SIZE**-0.5)
    )


def test_autocast_leaves_the_dtype_alone_and_the_lse_is_contiguous():
    with torch.autocast("cpu", torch.bfloat16):
        out, lse = natten.na2d(*qkv(4, 5), 3, return_lse=True)
    assert (out.dtype, lse.dtype, lse.shape) == (torch.float32, torch.float32, (2, 4, 5, 2))
    assert lse.is_contiguous()


def test_tuning_arguments_change_nothing():
    inputs = qkv(6, 6)
    (((q_tile, kv_tile), schedule),) = natten.get_configs_for_cutlass_hopper_fna(*inputs)
    (backward_tiles,) = natten.get_bwd_configs_for_cutlass_hopper_fna(*inputs)
    tuning = {"backend": "flex-fmha"}, "hopper-fna", q_tile, kv_tile, *backward_tiles, (2, 2), True, False
    tuned = natten.na2d(*inputs, 3, 1, 1, False, None, None, None, *tuning, schedule, True)
    assert torch.equal(tuned, natten.na2d(*inputs, 3, kernel_schedule="pp", xformers_kwargs={}))
    natten.na2d(*inputs, 6, backend="cutlass-fmha")  # not read, since the window is the grid


def test_each_rank_has_the_generic_signature_and_a_name_of_its_own():
    generic = inspect.signature(natten.functional.neighborhood_attention_generic)
    for axes, function in BY_AXES.items():
        assert (function.__name__, inspect.signature(function)) == (f"na{axes}d", generic)
        assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kernel_size": 1}, ValueError, "at least 2"),
        ({"kernel_size": (3, 3, 3)}, ValueError, "one int or a sequence of 2"),
        ({"kernel_size": 3.0}, ValueError, "one int"),
        ({"stride": 2, "dilation": False}, ValueError, "dilation is False"),
        ({"is_causal": 1}, ValueError, "one bool"),
        ({"stride": 4}, ValueError, "stride"),
        ({"dilation": 2}, ValueError, "axis"),
        ({"query": torch.zeros(2, 5, 2, SIZE)}, ValueError, "must have 5 axes"),
        ({"key": torch.zeros(2, 5, 7, 2, SIZE)}, ValueError, "grid"),
        ({"value": torch.zeros(2, 5, 6, 2, SIZE).half()}, ValueError, "float16"),
        ({"key": torch.zeros(2, 5, 6, 2, SIZE).to_sparse()}, NotImplementedError, "sparse"),
        ({"query": torch.zeros(2, 5, 6, 2, SIZE).to(torch.float8_e5m2)}, ValueError, "float8_e5m2"),
        ({"additional_keys": torch.zeros(2, 1, 2, SIZE)}, ValueError, "additional_values"),
        ({"q_tile_shape": (8, 8)}, ValueError, "kv_tile_shape"),
        ({"backend": "hopper-fmha"}, NotImplementedError, "hopper-fna"),
        ({"kernel_schedule": "fast"}, ValueError, "coop"),
    ],
)
def test_errors_have_nattens_types(changes, error, message):
    arguments = dict(zip(("query", "key", "value"), qkv(5, 6), strict=True))
    with pytest.raises(error, match=message):
        natten.na2d(**{**arguments, "kernel_size": 3, **changes})


def test_one_graph_serves_every_grid_under_autocast():
    def call(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            return natten.na2d(
                q, k, v, (3, 4), stride=2, backend="flex-fna", kernel_schedule="pp", return_lse=True
            )

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_passes(compiled, call, qkv(6, 7))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_passes(compiled, call, qkv(9, 5))
