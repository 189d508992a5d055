"""Masked attention over a group, against float64 on the whole sequence."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import tilesieve
from attention import reference
from attention.harness import Data, deterministic_algorithms, random_bounds, visible_under
from distributed.ranks import on_ranks
from tilesieve import masks
from tilesieve._parallel import routes
from tilesieve._parallel.agreement import LocalRows
from tilesieve.bench._attention.patterns import PATTERN_NAMES, make_pattern
from tilesieve.distributed import BalancedMask
from tilesieve.torch._peers import TorchPeers

TOKENS = 1333


def data_for(device, *lengths, **shape):
    size = 16 if device == "cpu" else 128
    return Data(device, *lengths, **{"heads": 2, "kv_heads": 1, "size": size, **shape})


def in_order(group, lengths, device):
    if isinstance(lengths, int):
        return torch.arange(lengths, device=device).tensor_split(group.size())[group.rank()]
    return torch.arange(sum(lengths), device=device).split(lengths)[group.rank()]


def run(group, data, mask, queries, keys=None, attention=tilesieve.attention, **options):
    """The results of all ranks together. `queries` and `keys` are the positions of this rank's."""
    keys = queries if keys is None else keys

    def on_own_tokens(q, k, v, sink):
        own = q[:, queries], k[:, keys], v[:, keys]
        out, lse = attention(*own, mask, sink=sink, return_lse=True, group=group, **options)
        whole_out = out.new_zeros(data.d_out.shape).index_copy(1, queries, out)
        return whole_out, lse.new_zeros(*lse.shape[:2], q.shape[1]).index_copy(2, queries, lse)

    results = data.differentiate(on_own_tokens)
    for name, x in results.items():
        dist.all_reduce(total := x.double().cpu().contiguous(), group=group)
        results[name] = total.to(x)
    return results


def check(group, data, mask, visible, queries, keys=None, **options):
    results = run(group, data, mask, queries, keys, **options)
    if group.rank() == 0:
        data.compare(results, visible, **options)


def short_rounds():
    """As in a long sequence, where a round brings about one rank's keys."""
    return mock.patch.object(routes, "FEWEST_ROUND_BLOCKS", 1)


def family(name, device, tokens=TOKENS):
    pattern = make_pattern(name, tokens, device)
    position = torch.arange(tokens, device=device)
    visible = pattern.visible(position[:, None], position)[None, None]
    if pattern.bounds is None:
        return masks.sliding_window(tokens, (None, None), causal=pattern.causal, device=device), visible
    return masks.intervals(pattern.bounds, causal=pattern.causal), visible


@pytest.mark.parametrize("name", PATTERN_NAMES)
@on_ranks(2, 3, 4)
def test_every_family(group, device, name):
    data = data_for(device, TOKENS).with_sink()
    mask, visible = family(name, device)
    balanced = BalancedMask(mask, group)
    with short_rounds():
        check(group, data, balanced, visible, balanced.positions)
    check(group, data, mask, visible, in_order(group, TOKENS, device))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys"),
    [
        ([300, 1, 129], [300, 1, 129]),
        ([0, 200, 57], [0, 200, 57]),
        ([5, 140, 0], [0, 30, 400]),
        ([0] * 3, [0] * 3),
    ],
    ids=["uneven", "an empty rank", "across", "nothing"],
)
@on_ranks(3)
def test_any_lengths_without_a_mask(group, device, queries, keys, causal):
    data = data_for(device, sum(queries), sum(keys), batch=2).with_d_lse()
    with short_rounds():
        check(
            group,
            data,
            None,
            None,
            in_order(group, queries, device),
            in_order(group, keys, device),
            causal=causal,
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("rounds", ["one", "several"])
@on_ranks(4)
def test_dtypes_and_a_mask_for_each_entry_and_head(group, device, dtype, rounds):
    data = data_for(device, 900, batch=2, heads=4, kv_heads=2, size=64, dtype=dtype).with_sink().with_d_lse()
    bounds = random_bounds(data.generator, 2, 2, 900, 900, False, 4, 256).to(device)
    balanced = BalancedMask(masks.intervals(bounds), group)
    with mock.patch.object(routes, "FEWEST_ROUND_BLOCKS", 64 if rounds == "one" else 1):
        check(group, data, balanced, visible_under(bounds, 900, False), balanced.positions, scale=0.1)


@on_ranks(2)
def test_odd_sizes_and_a_softcap(group, device):
    data = data_for(device, 300, size=12, value_size=5)
    check(group, data, None, None, in_order(group, 300, device), causal=True, softcap=3.0)


@on_ranks(3)
def test_block_flags_are_read_by_every_call(group, device):
    data = data_for(device, TOKENS)
    keep = (torch.rand(1, 2, 11, 11, generator=data.generator) < 0.4).to(device)
    mask = masks.blocks(keep, tokens=TOKENS, causal=True)
    balanced = BalancedMask(mask, group)
    for _ in range(2):
        check(group, data, balanced, mask.to_dense(), balanced.positions)
        keep.logical_not_()
    with pytest.raises(ValueError, match="must start at a multiple of 128"):
        run(group, data, mask, in_order(group, TOKENS, device))


@on_ranks(2)
def test_a_mask_of_local_rows(group, device):
    data = data_for(device, 400)
    bounds = random_bounds(data.generator, 1, 1, 400, 400, False, 4, 50).to(device)
    local = masks.intervals(bounds - 200 * group.rank(), query_length=200)
    check(group, data, LocalRows(local), visible_under(bounds, 400, False), in_order(group, 400, device))


@on_ranks(2)
def test_nan_in_padding_does_not_spread(group, device):
    data = data_for(device, 500)
    keep = torch.arange(500, device=device) % 5 > 0
    mask = masks.key_padding(keep)
    own = in_order(group, 500, device)
    clean = run(group, data, mask, own)
    data.k[:, ~keep] = data.v[:, ~keep] = torch.nan
    torch.testing.assert_close(run(group, data, mask, own), clean, atol=1e-2, rtol=1e-2)


def bytes_received(call):
    with mock.patch.object(
        TorchPeers, "start_exchange", autospec=True, side_effect=TorchPeers.start_exchange
    ) as spy:
        call()
    return sum(each.args[1].nbytes for each in spy.call_args_list)


@on_ranks(4)
def test_only_visible_keys_travel_and_shared_values_only_once(group, device):
    q, k, v = torch.randn(3, 1, 512, 1, 64, dtype=torch.bfloat16, device=device)
    mask = masks.sliding_window(2048, 200, device=device)
    keys = 256 * 64 * 2 if group.rank() > 0 else 0
    assert bytes_received(lambda: tilesieve.attention(q, k, v, mask, group=group)) == 2 * keys
    assert bytes_received(lambda: tilesieve.attention(q, k, k[..., :32], mask, group=group)) == keys
    apart = masks.documents([512] * 4, device=device)
    assert bytes_received(lambda: tilesieve.attention(q, k, v, apart, group=group)) == 0


@on_ranks(3)
def test_values_that_are_part_of_the_keys(group):
    whole = torch.randn(2, 1, 700, 1, 24, dtype=torch.float64, requires_grad=True)
    own = in_order(group, 700, "cpu")
    q, k = whole[:, :, own]
    with short_rounds():
        out = tilesieve.attention(q, k, k[..., :8], group=group)
    (gradient,) = torch.autograd.grad(out.square().sum(), whole)
    dist.all_reduce(gradient, group=group)
    exact, _ = reference.attention(*whole, whole[1, ..., :8])
    torch.testing.assert_close(out, exact[:, own])
    torch.testing.assert_close(gradient, *torch.autograd.grad(exact.square().sum(), whole))


@on_ranks(4)
def test_the_same_bits_on_every_run_and_under_checkpointing(group, device):
    def recomputed(*arguments, **options):
        return checkpoint(tilesieve.attention, *arguments, use_reentrant=False, **options)

    data, own = data_for(device, 1100), in_order(group, 1100, device)
    with deterministic_algorithms(), short_rounds():
        first = run(group, data, None, own)
        torch.testing.assert_close(run(group, data, None, own, attention=recomputed), first, rtol=0, atol=0)


@on_ranks(2)
def test_a_plan_is_made_once_unless_some_rank_lacks_it(group):
    q = torch.randn(1, 200, 1, 8)
    first, second = masks.documents([300, 100], device="cpu"), masks.documents([100, 300], device="cpu")

    def shares(mask):
        with mock.patch.object(TorchPeers, "share", autospec=True, side_effect=TorchPeers.share) as spy:
            tilesieve.attention(q, q, q, mask, group=group)
        return spy.call_count

    assert [shares(mask) for mask in (first, second, first, second)] == [2, 2, 1, 1]
    assert shares(masks.documents([300, 100], device="cpu") if group.rank() else first) == 2


@on_ranks(2)
def test_inside_a_compiled_function(group):
    q = torch.randn(1, 100, 1, 8) + group.rank()

    def layer(q):
        return tilesieve.attention(q * 2, q, q, causal=True, group=group) + 1

    torch.testing.assert_close(torch.compile(layer, backend="eager")(q), layer(q))
