"""FlashMask's benchmark masks, from their published bounds and from the builder that means the same."""

from itertools import accumulate

import pytest
import torch

from masks import predicates
from masks.predicates import assert_shows
from tilesieve import masks

PREFIXES = [110, 37, 66]
LENGTHS = [393, 275, 356]
TOKENS = sum(LENGTHS)
WINDOW = TOKENS // 16
GLOBALS = 16
GROUPS = [[prefix, 100, length - prefix - 100] for prefix, length in zip(PREFIXES, LENGTHS, strict=True)]

key = torch.arange(TOKENS)
query = key[:, None]
document = predicates.labels(range(3), LENGTHS, TOKENS)
end = torch.tensor([*accumulate(LENGTHS)])[document]
start = end - torch.tensor(LENGTHS)[document]
prefix_end = start + torch.tensor(PREFIXES)[document]
in_prefix = key < prefix_end
answer_end = torch.where(key < prefix_end + 100, prefix_end + 100, end)


def columns(*values):
    return torch.stack([torch.as_tensor(value).expand(TOKENS) for value in values], -1)[None, None]


# name: (causal, bounds, builder)
WITH_A_BUILDER = {
    "full": (False, columns(TOKENS, 0), lambda on: masks.documents([TOKENS], causal=False, device=on)),
    "causal": (True, columns(TOKENS), lambda on: masks.documents([TOKENS], device=on)),
    "sliding_window": (
        True,
        columns(key + WINDOW),
        lambda on: masks.sliding_window(TOKENS, WINDOW, device=on),
    ),
    "causal_document": (True, columns(end), lambda on: masks.documents(LENGTHS, device=on)),
    "document": (False, columns(end, start), lambda on: masks.documents(LENGTHS, causal=False, device=on)),
    "shared_question": (
        True,
        columns(torch.where(in_prefix, end, answer_end)),
        lambda on: masks.shared_prompt(GROUPS, device=on),
    ),
    "global_sliding_window": (
        False,
        columns(torch.where(key < GLOBALS, TOKENS, key + WINDOW + 1), TOKENS, GLOBALS, key - WINDOW),
        lambda on: masks.sliding_window(TOKENS, WINDOW + 1, causal=False, global_tokens=GLOBALS, device=on),
    ),
    "prefix_lm_document": (
        False,
        columns(end, torch.where(in_prefix, start, key)),
        lambda on: masks.prefix_lm(PREFIXES, LENGTHS, device=on),
    ),
    "prefix_lm_causal": (
        False,
        columns(TOKENS, torch.where(key < TOKENS // 2, 0, key)),
        lambda on: masks.prefix_lm([TOKENS // 2], [TOKENS], device=on),
    ),
}

evicted_at = torch.full((TOKENS,), TOKENS + 1)
evicted_at[torch.randperm(TOKENS, generator=torch.Generator().manual_seed(0))[: TOKENS // 2]] = key[
    TOKENS // 2 :
]
same_document = document[query] == document

# name: (causal bounds, which of the causal pairs are visible)
INTERVALS_ONLY = {
    "causal_blockwise": (columns(end, TOKENS - LENGTHS[-1]), same_document | (document[query] == 2)),
    "qk_sparse": (columns(key, torch.where(document == 1, end, key)), ~(same_document & (document == 1))),
    "random_eviction": (columns(evicted_at), query < evicted_at),
}


@pytest.mark.parametrize("name", WITH_A_BUILDER)
def test_builder_and_bounds_give_the_same_mask(device, name):
    causal, bounds, build = WITH_A_BUILDER[name]
    expected = predicates.intervals(bounds, causal, TOKENS)
    assert_shows(build(device), expected, device)
    assert_shows(masks.intervals(bounds.to(device), causal=causal), expected, device)


@pytest.mark.parametrize("name", INTERVALS_ONLY)
def test_the_other_families_come_from_intervals(device, name):
    bounds, visible = INTERVALS_ONLY[name]
    assert_shows(masks.intervals(bounds.to(device), causal=True), visible & (key <= query), device)
