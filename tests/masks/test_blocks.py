"""The builder of block masks."""

import pytest
import torch

from attention.test_errors import raises
from masks import predicates
from masks.predicates import assert_shows
from tilesieve import masks


def random_keep(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape))) < 0.6


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32], ids=str)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(256, 256), (1, 385), (300, 129), (0, 5)])
def test_from_lengths(device, queries, keys, causal, dtype):
    keep = (3 * random_keep(2, 3, -(-queries // 128), -(-keys // 128))).to(dtype)
    mask = masks.blocks(keep.to(device), tokens=keys, query_length=queries, causal=causal)
    assert_shows(
        mask, predicates.blocks(keep, queries, keys) & predicates.band(queries, keys, causal), device
    )


@pytest.mark.parametrize(("keep_batch", "bounds_batch"), [(1, 2), (2, 1), (2, 2)])
def test_heads_and_batches_broadcast_against_a_mask(device, keep_batch, bounds_batch):
    keep = random_keep(keep_batch, 3, 3, 3)
    bounds = torch.randint(300, (bounds_batch, 2, 300, 4), generator=torch.Generator().manual_seed(0))
    visible = predicates.blocks(keep, 300, 300).repeat_interleave(2, dim=1)
    visible = visible & predicates.intervals(bounds, False, 300).repeat_interleave(3, dim=1)
    mask = masks.blocks(keep.to(device), masks.intervals(bounds.to(device)))
    assert_shows(mask, visible, device)
    torch.library.opcheck(torch.ops.tilesieve.mask_expand, (mask._storage, mask._blocks, 300, 300))


def test_blocks_over_blocks_intersect_and_leave_the_first_mask_alone(device):
    first, second = random_keep(1, 2, 3, 3), random_keep(2, 4, 3, 3)
    inner = masks.blocks(first.to(device), tokens=300)
    outer = masks.blocks(second.to(device), inner)
    assert_shows(outer, predicates.blocks(first.repeat_interleave(2, dim=1) & second, 300, 300), device)
    assert_shows(inner, predicates.blocks(first, 300, 300), device)


def documents(batch=1):
    return masks.documents([[100, 100]] * batch, device="cpu")


REFUSALS = {
    "keep is torch.float32, but must be bool or an integer": lambda keep: masks.blocks(
        keep.float(), tokens=200
    ),
    "keep has shape [2, 2], but must be [batch, heads": lambda keep: masks.blocks(keep[0, 0], tokens=200),
    "for 200 queries and 257 keys it must be [batch, heads, 2, 3]": lambda keep: masks.blocks(
        keep, tokens=257, query_length=200
    ),
    "at least one head": lambda keep: masks.blocks(keep[:, :0], tokens=200),
    "tokens is needed": masks.blocks,
    "causal is given beside a mask": lambda keep: masks.blocks(keep, documents(), causal=True),
    "keep has batch size 2 and mask 3": lambda keep: masks.blocks(keep, documents(3)),
    "keep is on meta, but must be on mask's device, cpu": lambda keep: masks.blocks(
        keep.to("meta"), documents()
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_argument_is_named(message):
    with raises(message):
        REFUSALS[message](random_keep(2, 1, 2, 2))


def test_an_argument_of_the_wrong_type_is_named():
    with raises("keep is a list", TypeError):
        masks.blocks([[[[1]]]], tokens=5)
    with raises("mask is a int", TypeError):
        masks.blocks(random_keep(1, 1, 1, 1), 5)
