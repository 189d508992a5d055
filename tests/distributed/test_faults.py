"""A fault on one rank is an error on all, never a hang."""

import datetime
import os
import time

import pytest
import torch
import torch.distributed as dist

import tilesieve
from distributed.ranks import join, on_ranks, start
from tilesieve import masks
from tilesieve.distributed import BalancedMask

# From a good q [1, 200, 2, 8] to what rank 1 passes instead.
FAULTS = {
    "disagree on the heads and their sizes": lambda q: dict.fromkeys("qkv", q[..., :4]),
    "disagree on the batch size: 1 on rank 0, but 2 on rank 1": lambda q: dict.fromkeys(
        "qkv", q.repeat(2, 1, 1, 1)
    ),
    "disagree on the dtype": lambda q: dict.fromkeys("qkv", q.double()),
    "disagree on scale": lambda _: {"scale": 0.5},
    "disagree on the mask's lengths": lambda _: {"mask": None},
    "disagree on whether gradients are wanted": lambda q: {"v": q.clone().requires_grad_()},
    r"400 queries and 400 keys, but the ranks hold \[200, 150\]": lambda q: dict.fromkeys("qkv", q[:, :150]),
    "k has dtype float64": lambda q: {"k": q.double()},
    "q is a list": lambda _: {"q": []},
    "causal is set beside a mask": lambda _: {"causal": True},
    "mask has batch size 3": lambda _: {"mask": masks.documents([[400]] * 3, device="cpu")},
    "does not take block_maxima": lambda _: {"block_maxima": 128},
    "does not take FP8": lambda q: dict.fromkeys("qkv", q.to(torch.float8_e4m3fn)),
}


@pytest.mark.parametrize("message", FAULTS)
@on_ranks(2)
def test_every_rank_names_the_fault_and_the_group_lives_on(group, message):
    q = torch.randn(1, 200, 2, 8)
    good = {"q": q, "k": q, "v": q, "mask": masks.documents([300, 100], device="cpu"), "group": group}
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        tilesieve.attention(**{**good, **(FAULTS[message](q) if group.rank() else {})})
    assert tilesieve.attention(**good).isfinite().all()


@on_ranks(2)
def test_misuse_of_a_balanced_mask(group):
    q = torch.randn(1, 512, 1, 8)
    balanced = BalancedMask(masks.documents([1024] if group.rank() else [128] * 8, device="cpu"), group)
    with pytest.raises(ValueError, match="disagree on the balanced mask"):
        tilesieve.attention(q, q, q, balanced, group=group)
    balanced = BalancedMask(masks.documents([1024], device="cpu"), group)
    with pytest.raises(
        ValueError, match=r"hold \[500, 500\] tokens, but the balanced mask gives them \[512, 512\]"
    ):
        tilesieve.attention(*[q[:, :500]] * 3, balanced, group=group)
    with pytest.raises(TypeError, match="BalancedMask, but without a group"):
        tilesieve.attention(q, q, q, balanced)
    with pytest.raises(ValueError, match="needs equally many"):
        BalancedMask(masks.sliding_window(100, 4, query_length=50, device="cpu"), group)


def _attend_beside_a_failing_rank(store, rank, failure):
    join(store, rank, 2, seconds=60)
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    q = torch.randn(1, 200, 1, 8, requires_grad=True)
    out = tilesieve.attention(q, q, q, group=group)
    if rank == 1:
        os._exit(0) if failure == "dies" else time.sleep(600)
    with pytest.raises(RuntimeError):
        out.sum().backward()
    os._exit(0)


@pytest.mark.parametrize("failure", ["dies", "stalls"])
def test_a_rank_that_fails_between_the_passes(tmp_path, failure):
    ranks = [start(_attend_beside_a_failing_rank, tmp_path / "store", rank, failure) for rank in range(2)]
    ranks[0].join(100)
    status = ranks[0].exitcode
    for process in ranks:
        process.kill()
    assert status == 0
