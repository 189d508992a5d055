"""Any ordinary tensor: views, odd strides and offsets, and nothing at all."""

import math

import pytest
import torch

import tilesieve
from attention.harness import SIZES, Data


def inside_nan(x, shape, view):
    """x's values in `view` of a larger tensor, whose other elements must not be read."""
    return view(torch.full(shape, math.nan, dtype=x.dtype, device=x.device)).copy_(x)


def permuted(order):
    return lambda x: x.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])


def widened(axis, before, after):
    def layout(x):
        shape = [size + (before + after) * (each == axis) for each, size in enumerate(x.shape)]
        return inside_nan(x, shape, lambda whole: whole.narrow(axis, before, x.shape[axis]))

    return layout


LAYOUTS = {
    "heads_first": permuted([0, 2, 1, 3]),
    "tokens_first": permuted([1, 0, 2, 3]),
    "tokens_last": permuted([0, 2, 3, 1]),
    "cut_tokens": widened(1, 3, 130),
    "cut_heads": widened(2, 1, 2),
    "cut_channels": widened(3, 8, 16),
    "odd_row_stride": widened(3, 0, 1),
    "misaligned": lambda x: inside_nan(x, (x.numel() + 1,), lambda whole: whole[1:].view(x.shape)),
    "every_other_channel": lambda x: inside_nan(x, (*x.shape, 2), lambda whole: whole[..., 0]),
    "expanded_batch": lambda x: x[:1].expand_as(x),
    "expanded_heads": lambda x: x[:, :, :1].expand_as(x),
}

# These keep each row in one piece, on a boundary of 16 bytes.
ALIGNED_LAYOUTS = {
    name: layout
    for name, layout in LAYOUTS.items()
    if name.endswith("_first") or name.startswith(("cut", "exp"))
}


@SIZES
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_operand_in_one_layout(device, layout, size):
    data = Data(device, 150, 200, batch=2, heads=4, kv_heads=2, size=size)
    data.q, data.k, data.v, data.d_out = map(LAYOUTS[layout], (data.q, data.k, data.v, data.d_out))
    data.check(causal=True)


@pytest.mark.parametrize("layout", ["heads_first", "misaligned"])
@pytest.mark.parametrize("name", ["q", "k", "v", "d_out"])
def test_one_operand_in_a_layout_of_its_own(device, name, layout):
    data = Data(device, 150, batch=2, heads=2, dtype=torch.bfloat16)
    setattr(data, name, LAYOUTS[layout](getattr(data, name)))
    data.check()


def test_axes_of_size_one_may_have_any_stride(device):
    data = Data(device, 1, 150)
    data.q, data.d_out = (x.as_strided(x.shape, (3, 5, 7, 1)) for x in (data.q, data.d_out))
    data.k, data.v = (x.as_strided(x.shape, (0, 128, 1, 1)) for x in (data.k, data.v))
    data.check()


def test_packed_qkv_gets_one_gradient(device):
    data = Data(device, 200, batch=2, heads=4, kv_heads=2)
    qkv = torch.cat([data.q, data.k, data.v], dim=2).requires_grad_()
    out = tilesieve.attention(*qkv.split([4, 2, 2], dim=2), causal=True)
    out.backward(data.d_out)
    data.compare(
        {"out": out, **dict(zip(["d_q", "d_k", "d_v"], qkv.grad.split([4, 2, 2], dim=2), strict=True))},
        causal=True,
    )


def test_one_tensor_as_q_k_and_v(device):
    data = Data(device, 200, heads=2)
    data.k = data.v = data.q
    data.check(scale=0.02)


def test_gradients_of_plain_sums_are_expanded_scalars(device):
    data = Data(device, 150, batch=2, heads=2).with_d_lse()
    data.d_out = data.d_out.new_ones(()).expand_as(data.d_out)
    data.d_lse = data.d_lse.new_ones(()).expand_as(data.d_lse)
    data.check(causal=True)


def test_strided_sink_and_lse_gradient(device):
    data = Data(device, 150, batch=2, heads=3).with_sink().with_d_lse()
    data.sink = inside_nan(data.sink, (3, 3), lambda whole: whole[:, 1])
    data.d_lse = inside_nan(data.d_lse, (150, 3, 3), lambda whole: whole.permute(2, 1, 0)[1:])
    data.check(causal=True)


def test_strides_past_2_to_the_31_elements(device):
    """Only the elements in use are touched, so the CPU commits little of the 4 GB."""
    data = Data(device, 130, batch=3, dtype=torch.bfloat16)
    storage = torch.empty(2**31 + 2**20, dtype=data.dtype, device=device)
    for index, name in enumerate(["q", "k", "v", "d_out"]):
        x = getattr(data, name)
        strides = (2**30 + 64, 128, 128, 1) if index % 2 else (128, (2**31 // 129 // 1024 + 1) * 1024, 128, 1)
        setattr(data, name, storage.as_strided(x.shape, strides, [0, 2**15, 512, 2**16][index]).copy_(x))
    data.check(causal=True)


@pytest.mark.parametrize("sink", [False, True])
@pytest.mark.parametrize("kind", ["dense", "causal", "intervals"])
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 7), (2, 0, 7), (2, 5, 0), (2, 0, 0)])
def test_empty_tensors(device, batch, queries, keys, kind, sink):
    data = Data(device, queries, keys, batch=batch, heads=4, kv_heads=2).with_d_lse()
    if sink:
        data.with_sink()
    mask = None
    if kind == "intervals":
        bounds = torch.zeros(1, 1, keys, 4, dtype=torch.int32, device=device)
        mask = tilesieve.masks.intervals(bounds, query_length=queries)
    results = data.run(mask, causal=kind == "causal")

    for name, like in {"out": data.q, "d_q": data.q, "d_k": data.k, "d_v": data.v}.items():
        assert torch.equal(results[name], torch.zeros_like(like)), name
    lse = data.sink[:, None] if sink else torch.tensor(-math.inf, device=device)
    torch.testing.assert_close(results["lse"], lse.expand(batch, 4, queries))
    if sink:
        torch.testing.assert_close(results["d_sink"], data.d_lse.sum((0, 2)), rtol=1e-4, atol=1e-4)
