"""The masks and cases that the attention benchmark times."""

import pytest
import torch

import tilesieve
from tilesieve.bench._attention.cases import cases
from tilesieve.bench._attention.patterns import PATTERN_NAMES, make_pattern

# At 8192 and 32768 tokens, counted pair by pair. Results are comparable only while these hold.
VISIBLE_PAIRS = {
    "full": (67108864, 1073741824),
    "causal": (33558528, 536887296),
    "sliding_window": (4071168, 65043456),
    "causal_document": (7640606, 122207658),
    "short_documents": (1723666, 7155861),
    "document": (15273020, 244382548),
    "shared_question": (4778272, 76394049),
    "prefix_lm_document": (8486351, 135776239),
    "global_sliding_window": (9113024, 145716992),
    "random_eviction": (16733580, 268367116),
}


def dense(pattern):
    index = torch.arange(pattern.tokens)
    return pattern.visible(index[:, None], index)


@pytest.mark.parametrize("name", PATTERN_NAMES)
def test_masks_are_the_published_ones(name, device):
    counts = tuple(make_pattern(name, tokens, device).visible_pairs() for tokens in (8192, 32768))
    assert counts == VISIBLE_PAIRS[name]


@pytest.mark.parametrize("name", PATTERN_NAMES)
def test_every_statement_of_a_mask_agrees_with_its_predicate(name):
    pattern = make_pattern(name, 1001, "cpu")
    visible = dense(pattern)
    assert pattern.visible_pairs() == visible.sum()
    if pattern.bounds is not None:
        mask = tilesieve.masks.intervals(pattern.bounds, causal=pattern.causal)
        assert torch.equal(mask.to_dense()[0, 0], visible)
    if pattern.offsets is not None:
        lengths = torch.tensor(pattern.offsets).diff().tolist()
        blocks = torch.block_diag(*(torch.ones(n, n, dtype=torch.bool) for n in lengths))
        assert torch.equal(blocks.tril() if pattern.causal else blocks, visible)


def test_flops_count_visible_pairs_in_every_query_head():
    case = cases()["causal-8k"]
    forward = 4 * 128 * 4 * 32 * (8192 * 8193 // 2)
    assert case.flops(make_pattern("causal", 8192, "cpu")) == {"forward": forward, "backward": forward * 2.5}


def test_peers_get_only_masks_that_they_can_express():
    for case in cases().values():
        pattern = make_pattern(case.mask, 1001, "cpu")
        assert "cudnn" not in case.peers or pattern.bounds is None
        assert "varlen" not in case.peers or pattern.offsets is not None
