"""Windows with a left and a right side of their own."""

import pytest
import torch

from masks import predicates
from masks.predicates import assert_shows
from tilesieve import masks

WINDOWS = pytest.mark.parametrize(
    "window", [(5, 140), (140, 1), (None, 7), (7, None), (None, None), (2**40, 3)], ids=str
)
CAUSALITY = pytest.mark.parametrize("causal", [False, True])


def test_left_is_behind_and_right_ahead(device):
    visible = masks.sliding_window(7, (3, 2), causal=False, device=device).to_dense()
    assert visible[0, 0, 3].tolist() == [False, True, True, True, True, False, False]


@WINDOWS
@CAUSALITY
@pytest.mark.parametrize(("queries", "global_tokens"), [(300, 0), (300, 4), (298, 4), (9, 4), (420, 0)])
def test_sliding_window(device, window, causal, queries, global_tokens):
    mask = masks.sliding_window(
        300, window, causal=causal, global_tokens=global_tokens, query_length=queries, device=device
    )
    assert_shows(mask, predicates.sliding_window(300, window, causal, global_tokens, queries), device)


@WINDOWS
@CAUSALITY
def test_documents(device, window, causal):
    mask = masks.documents([200, 3, 90], tokens=300, causal=causal, window=window, device=device)
    assert_shows(mask, predicates.documents([200, 3, 90], 300, causal, window), device)


@WINDOWS
@CAUSALITY
def test_key_padding(device, window, causal):
    keep = torch.arange(300) % 7 > 0
    mask = masks.key_padding(keep, causal=causal, window=window, query_length=200, device=device)
    assert_shows(mask, predicates.band(200, 300, causal, window) & keep, device)


def test_under_torch_compile(device):
    torch.compiler.reset()
    compiled = torch.compile(masks.sliding_window, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_shows(
        compiled(50, (None, 4), causal=False, device=device),
        predicates.band(50, 50, False, (None, 4)),
        device,
    )


@pytest.mark.parametrize(
    ("window", "message"),
    [
        ((0, 3), "window's left side is 0, but must be at least 1"),
        ((None, -1), "window's right side is -1"),
        ((1, 2, 3), "a number or a pair"),
    ],
)
def test_a_bad_window_is_named(window, message):
    with pytest.raises(ValueError, match=message):
        masks.documents([4], window=window, device="cpu")
