"""Counting a mask's work, dealing its tokens out, and moving them."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from attention.harness import random_bounds
from distributed.ranks import on_ranks
from distributed.test_attention import family, in_order
from tilesieve import masks
from tilesieve._parallel import tiles
from tilesieve._parallel.balanced import balanced_layout
from tilesieve._parallel.plan import Planner
from tilesieve._parallel.routes import Routes
from tilesieve.bench._attention.patterns import PATTERN_NAMES, make_pattern
from tilesieve.distributed import BalancedMask
from tilesieve.torch._framework import TorchFramework


def framework(device):
    return TorchFramework(torch.device(device))


@pytest.mark.sanitize
def test_counts_are_those_of_the_tiles_with_a_visible_pair(device):
    keep = torch.rand(1, 3, 8, 8, device=device) < 0.7
    mask = masks.blocks(keep, masks.documents([[300, 600], [500, 400]], tokens=1000, device=device))
    seen = F.max_pool2d(mask.to_dense().float(), 128, ceil_mode=True).sum((0, 1)).long()
    reach = torch.empty(8, 4, dtype=torch.int64, device=device)
    (counts,) = tiles.count_tiles(framework(device), [tiles.MaskParts.of(mask)], reach)
    assert reach.tolist() == [[0, end, end, end] for end in range(1, 5)] + [
        [2, end, end, end] for end in range(5, 9)
    ]
    assert counts == (seen.sum(1).tolist(), seen.sum(0).tolist())


@pytest.mark.sanitize
@pytest.mark.parametrize("causal", [False, True])
def test_a_selection_holds_the_chosen_pairs(device, causal):
    bounds = random_bounds(torch.Generator().manual_seed(0), 2, 2, 700, 900, causal, 2 if causal else 4, 7)
    mask = masks.intervals(bounds.to(device), causal=causal, query_length=700)
    queries, keys = [(3, 131), (300, 428), (640, 700)], [(768, 896), (896, 900), (10, 138)]
    part = tiles.select(framework(device), tiles.MaskParts.of(mask), queries, keys, padded=True)
    rows = torch.cat([mask.to_dense()[:, :, begin:end] for begin, end in queries], 2)
    expected = torch.cat([F.pad(rows[..., begin:end], (0, 128 - end + begin)) for begin, end in keys], 3)
    assert torch.equal(masks.Mask(part.storage, 316, 384).to_dense(), expected)


@pytest.mark.parametrize("name", PATTERN_NAMES)
def test_eight_ranks_get_equal_tokens_and_like_work(name):
    pattern = make_pattern(name, 2**17, "cpu")
    mask = masks.sliding_window(2**17, (None, None), causal=pattern.causal, device="cpu")
    if pattern.bounds is not None:
        mask = masks.intervals(pattern.bounds, causal=pattern.causal)
    layout, chunk = balanced_layout(framework("cpu"), mask, 8)
    ((work, _),) = tiles.count_tiles(framework("cpu"), [tiles.MaskParts.of(mask)])
    planners = [
        Planner(framework("cpu"), tiles.MaskParts.of(mask), layout.blocks(rank), layout, rank)
        for rank in range(8)
    ]
    fetched = [planner.need().bit_count() for planner in planners]
    loads = [
        sum(3 + work[begin // 128] + 7 * ((count > 128) + (count > 640)) for begin, _ in layout.blocks(rank))
        + 2 * count
        for rank, count in enumerate(fetched)
    ]
    assert chunk <= 512
    assert layout.lengths() == [2**14] * 8
    assert max(loads) <= 1.05 * sum(loads) / 8


@given(st.lists(st.integers(0, 90), min_size=1, max_size=12), st.randoms())
def test_routes_bring_each_needed_block_once_in_bounded_rounds(counts, random):
    owners = [rank for rank, count in enumerate(counts) for _ in range(count)]
    share = random.random()
    wanted = [
        [i for i, owner in enumerate(owners) if owner != rank and random.random() < share]
        for rank in range(len(counts))
    ]
    routes = Routes([sum(1 << block for block in blocks) for blocks in wanted], counts)
    for receiver, blocks in enumerate(wanted):
        trips = [
            (number, sum(counts[:sender]) + block)
            for sender in range(len(counts))
            for number, block in routes.between(sender, receiver)
        ]
        assert [block for _, block in trips] == blocks
        sizes = [sum(number == each for number, _ in trips) for each in range(routes.rounds)]
        assert sum(sizes) == len(blocks)
        assert sum(sizes[:1]) <= max(*counts, 64)
        assert max(sizes, default=0) <= 4 * max(*counts, 64)
        assert [bool(size) for size in sizes] == sorted(map(bool, sizes), reverse=True)


@pytest.mark.parametrize("lengths", [1333, [1000, 0, 333]], ids=["even", "uneven"])
@on_ranks(3)
def test_activations_move_there_and_back_with_their_gradients(group, device, lengths):
    balanced = BalancedMask(family("causal", device)[0], group)
    own = in_order(group, lengths, device)
    whole, weights = torch.randn(2, 2, 3, 1333, device=device)
    x = whole[..., own].requires_grad_()
    dealt = balanced.scatter(x, -1)
    assert torch.equal(dealt, whole[..., balanced.positions])
    assert torch.equal(dealt, balanced.take(whole, -1))
    (gradient,) = torch.autograd.grad(dealt, x, balanced.take(weights, 2))
    assert torch.equal(gradient, weights[..., own])
    assert torch.equal(balanced.gather(dealt, 2, None if lengths == 1333 else lengths), x)
    assert torch.equal(balanced.scatter(own, 0), balanced.positions)
    assert torch.equal(balanced.scatter(own % 3 == 0, 0), balanced.positions % 3 == 0)


@on_ranks(2)
def test_moves_refuse_what_does_not_add_up(group):
    balanced = BalancedMask(masks.documents([512], device="cpu"), group)
    with pytest.raises(ValueError, match=r"hold \[100, 100\] tokens, but the mask has 512"):
        balanced.scatter(torch.ones(1, 100))
    with pytest.raises(ValueError, match="disagree on x's shape"):
        balanced.scatter(torch.ones(1 + group.rank(), 256))
    with pytest.raises(ValueError, match="must share 512 tokens among 2 ranks"):
        balanced.gather(torch.ones(1, 256), lengths=[500, 13])
    with pytest.raises(ValueError, match="dim is 2, but x has shape"):
        balanced.gather(torch.ones(1, 256), 2)
    with pytest.raises(ValueError, match="must hold the mask's 512 tokens"):
        balanced.take(torch.ones(1, 256))
