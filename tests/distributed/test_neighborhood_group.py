"""Neighborhood attention over slabs of a grid. Every rank makes the whole problem, and checks its part."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tilesieve
from attention import fp8
from attention.test_errors import raises
from distributed.ranks import on_ranks
from neighborhood.harness import GridData
from neighborhood.windows import Grid
from tilesieve.nn import NeighborhoodAttention

IMAGE = Grid((11, 6), (5, 3), dilation=(2, 1))
# On Hopper this one reaches the kernels that read through the copy engine.
LARGE = Grid((24, 36), (12, 16), stride=(1, 4), dilation=(2, 1))
GRIDS = {"1d": Grid((37,), 9, stride=2, causal=True), "2d": IMAGE, "3d": Grid((3, 4, 5), 3)}


def own_slab(group, length):
    """Uneven, and with four ranks the second is empty."""
    tenths = {1: [0, 10], 2: [0, 7, 10], 3: [0, 1, 5, 10], 4: [0, 4, 4, 5, 10]}[group.size()]
    return slice(*(length * tenth // 10 for tenth in tenths[group.rank() :][:2]))


def summed(x, group):
    total = x.detach().to("cuda" if dist.get_backend(group) == "nccl" else "cpu", torch.float64, copy=True)
    dist.all_reduce(total, group=group)
    return total.to(x)


def over(group):
    """The operator on whole tensors, with zeros in place of the other ranks' slabs of its results."""

    def operator(q, k, v, *, key_mask=None, **options):
        slab = own_slab(group, q.shape[1])
        key_mask = None if key_mask is None else key_mask[:, slab]
        slabs = (x[:, slab] for x in (q, k, v))
        out, lse = tilesieve.neighborhood_attention(*slabs, key_mask=key_mask, group=group, **options)
        assert out.is_contiguous()
        assert lse.is_contiguous()
        whole_out = out.new_zeros(*q.shape[:-1], v.shape[-1])
        whole_lse = lse.new_zeros(len(q), q.shape[-2], *q.shape[1:-2])
        whole_out[:, slab], whole_lse[:, :, slab] = out, lse
        return whole_out, whole_lse

    return operator


def check(group, data, **options):
    """The sum over the ranks joins their slabs, and adds up their shares of the replicated gradients."""
    ours = data.differentiate(data.attention(over(group), **options))
    ours = {name: summed(x, group) for name, x in ours.items()}
    if data.dtype == torch.float64:
        torch.testing.assert_close(
            ours, data.differentiate(data.attention(**options)), rtol=1e-11, atol=1e-11
        )
        return
    for name, x in data.differentiate(data.attention(**options)).items():
        # A KV head's gradient is rounded once by each rank that has the head.
        sizes = x.float().norm(dim=-1)
        errors = (ours[name].float() - x.float()).norm(dim=-1)
        assert (errors <= 2**-6 * sizes.clamp_min(sizes.mean())).all(), name


def problem(device, grid=IMAGE, **shape):
    dtype = torch.float64 if device == "cpu" else torch.bfloat16
    return GridData(device, grid, **{"batch": 2, "dtype": dtype, **shape}).with_d_lse()


def with_everything(data):
    return data.with_bias().with_key_mask().with_extra_keys(5, masked=True)


@pytest.mark.parametrize("grid", GRIDS)
@on_ranks(1, 2, 3, 4)
def test_it_equals_one_device(group, device, grid):
    check(group, problem(device, GRIDS[grid], heads=4), scale=0.3)


# Heads that do not divide; KV heads that ranks share; a rank with three runs of heads; ranks with none.
@pytest.mark.parametrize(("heads", "kv_heads"), [(5, 5), (6, 2), (7, 1), (15, 5), (2, 2), (1, 1)])
@on_ranks(2, 3, 4)
def test_any_heads_with_every_option(group, device, heads, kv_heads):
    check(group, with_everything(problem(device, heads=heads, kv_heads=kv_heads)))


@on_ranks(3)
def test_large_windows(group, device):
    data = problem(device, LARGE, heads=4, kv_heads=2, size=128 if device == "cuda" else 8)
    check(group, data.with_key_mask().with_extra_keys(5, masked=True))


@pytest.mark.parametrize("batch", [0, 1])
@on_ranks(3)
def test_rows_of_odd_bytes_in_16_bits(group, batch):
    shape = {"heads": 4, "kv_heads": 1, "size": 5, "value_size": 3, "batch": batch}
    check(group, with_everything(problem("cpu", dtype=torch.bfloat16, **shape)))


@pytest.mark.parametrize("heads", [2, 6])
@on_ranks(4)
def test_fp8(group, device, heads):
    grid, size = (LARGE, 128) if device == "cuda" else (IMAGE, 16)
    data = GridData(device, grid, batch=2, heads=heads, kv_heads=2, size=size)
    q, k, v = fp8.quantized(data)
    # Each form of factor: for each batch entry and head, for each head, and one number.
    k = k._replace(descale=k.descale[:1].expand(2, -1))
    v = v._replace(descale=torch.full_like(v.descale, 2**-6))
    values = [data.on_grid(x.values) for x in (q, k, v)]
    results = over(group)(*values, **grid.options, descale=(q.descale, k.descale[0], 2**-6), return_lse=True)
    out, lse = (summed(x, group) for x in results)
    visible = (grid.entries() >= 0).to(device)[None, None]
    fp8.check(out.flatten(1, -3), lse.flatten(2), q.exact(), k.exact(), v.exact(), visible)


@pytest.mark.parametrize("learner", ["k", "bias"])
@on_ranks(3)
def test_one_input_learns(group, learner):
    data = problem("cpu", heads=2).with_bias()
    x = getattr(data, learner).requires_grad_()
    gradients = []
    for operator in over(group), tilesieve.neighborhood_attention:
        out, _ = data.attention(operator)(data.q, data.k, data.v, None, data.bias, None, None)
        gradients += torch.autograd.grad(out, x, data.d_out)
    torch.testing.assert_close(summed(gradients[0], group), gradients[1])


@on_ranks(2)
def test_each_pass_takes_two_transfers_that_carry_each_byte_once(group):
    q, k, v = (torch.randn(1, 4, 6, heads, 8, requires_grad=True) for heads in (4, 2, 2))
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as transfer:
        out = tilesieve.neighborhood_attention(q, k, v, 5, group=group)
        out.sum().backward()
    operands = q.nbytes + k.nbytes + v.nbytes
    assert [call.args[1].nbytes for call in transfer.mock_calls] == [
        operands,
        out.nbytes,
        out.nbytes,
        operands,
    ]


@pytest.mark.parametrize("compiled", [False, True])
@on_ranks(4)
def test_the_layer(group, compiled):
    layer = NeighborhoodAttention(
        24, 3, **IMAGE.options, position_bias=True, group=group, dtype=torch.float64
    )
    alone = copy.deepcopy(layer)
    assert alone.group is group
    assert alone.position_bias is not layer.position_bias
    alone.group = None
    x, d_out = torch.randn(2, 2, *IMAGE.shape, 24, dtype=torch.float64)
    key_mask = torch.rand(2, *IMAGE.shape) < 0.8
    slab = own_slab(group, x.shape[1])

    out = (torch.compile(layer, backend="eager") if compiled else layer)(x[:, slab], key_mask[:, slab])
    expected = alone(x, key_mask)
    torch.testing.assert_close(out, expected[:, slab])
    shares = torch.autograd.grad(out, list(layer.parameters()), d_out[:, slab])
    totals = torch.autograd.grad(expected, list(alone.parameters()), d_out)
    torch.testing.assert_close([summed(share, group) for share in shares], totals)


@on_ranks(2)
def test_autocast_and_checkpointing(group):
    def attend(x):
        with torch.autocast("cpu", torch.bfloat16):
            return tilesieve.neighborhood_attention(x, x, x, 3, group=group)

    x = torch.randn(1, 2 + group.rank(), 3, 8, requires_grad=True)
    outs = attend(x), torch.utils.checkpoint.checkpoint(attend, x, use_reentrant=False)
    assert outs[0].dtype == torch.bfloat16
    assert torch.equal(*(torch.autograd.grad(out.sum(), x)[0] for out in outs))


def call(group, **changes):
    x = torch.zeros(1, 3, 4, 2, 8)
    return tilesieve.neighborhood_attention(**{"q": x, "k": x, "v": x, "window": 3, **changes}, group=group)


@on_ranks(2)
def test_a_difference_raises_on_every_rank(group):
    x = torch.zeros(1, 3, 4, 2, 8)
    for message, changes in {
        "on window: [3, 3] on rank 0, but [2, 2] on rank 1": {"window": 2},
        "on scale: None on rank 0, but 0.5": {"scale": 0.5},
        "on v: float32 [1, slab, 4, 2, 8] on rank 0, but float32 [1, slab, 4, 2, 4]": {"v": x[..., :4]},
        "on k: float32...float64": {"k": x.double()},
        "on the tensors given: q k v on rank 0, but q k v bias": {"bias": torch.zeros(2, 5, 5)},
        "on what needs a gradient: nothing on rank 0, but q": {"q": x.clone().requires_grad_()},
        "on return_lse": {"return_lse": True},
    }.items():
        with raises(f"ranks disagree {message}"):
            call(group, **(changes if group.rank() else {}))
    with raises("ranks disagree on descale"):
        call(group, **dict.fromkeys("qkv", x.to(fp8.E4M3)), descale=(1.0 + group.rank(), None, None))
    assert call(group).shape == x.shape


@on_ranks(2)
def test_one_ranks_bad_argument_raises_on_every_rank(group):
    x = torch.zeros(1, 3, 4, 2, 8)
    for message, changes in {
        "k has the grid [2, 4]": {"k": x[:, :2]},
        "key_mask has shape [1, 6, 4]": {"key_mask": torch.ones(1, 6, 4, dtype=torch.bool)},
        "v is on meta": {"v": x.to("meta")},
    }.items():
        with raises(message):
            call(group, **(changes if group.rank() else {}))
    with raises("q is a list", TypeError if group.rank() else ValueError):
        call(group, q=[] if group.rank() else x)
    with raises("x has shape [1, 3, 4, 9]"):
        NeighborhoodAttention(8, 2, (3, 3), group=group)(torch.zeros(1, 3, 4, 8 + group.rank()))


@on_ranks(3)
def test_a_rank_with_no_heads_refuses_what_the_others_do(group):
    x = torch.zeros(1, 3, 4, 2, 8)
    with raises("window is 10...at most the axis's length, 9"):
        call(group, window=(10, 3))
    with raises("k has 3 heads, which must divide q's 2"):
        call(group, k=x[..., [0, 1, 1], :])
    with raises("bias has shape [3, 5, 5], but must be [2, 5, 5]"):
        call(group, bias=torch.zeros(3, 5, 5))
    with raises("scale is nan"):
        call(group, scale=float("nan"))
    with raises("no gradients", NotImplementedError):
        call(group, **dict.fromkeys("qkv", x.to(fp8.E4M3).requires_grad_())).sum().backward()


@on_ranks(1)
def test_what_is_no_group_is_named(group):
    with raises("group is a list", TypeError):
        call([group])


@pytest.mark.gpu
def test_nccl_with_one_rank(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        check(dist.group.WORLD, with_everything(problem("cuda", heads=4, kv_heads=2)))
    finally:
        dist.destroy_process_group()
