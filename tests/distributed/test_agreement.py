"""Ranks learn of each other's faults before any transfer."""

import pytest
import torch

from distributed.ranks import on_ranks
from tilesieve._parallel.peers import Terms, agree
from tilesieve.torch._peers import TorchPeers


def peers_of(group):
    return TorchPeers(group, torch.device("cpu"))


@on_ranks(1, 3)
def test_each_rank_learns_the_others_own_terms(group):
    owns = agree(peers_of(group), "f", lambda: Terms({"heads": 8}, [group.rank(), "x"]))
    assert owns == [[rank, "x"] for rank in range(group.size())]


@on_ranks(3)
def test_a_difference_is_named_on_every_rank(group):
    with pytest.raises(ValueError, match="disagree on heads: 8 on rank 0, but 4 on rank 2"):
        agree(peers_of(group), "f", lambda: Terms({"heads": 4 if group.rank() == 2 else 8}))
    with pytest.raises(ValueError, match="disagree on the call: g on rank 0, but f on rank 1"):
        agree(peers_of(group), "f" if group.rank() else "g", lambda: Terms({}))


@on_ranks(2)
def test_one_ranks_refusal_reaches_the_other(group):
    def check():
        if group.rank() == 1:
            raise TypeError("q is a list" + " é" * 2000)
        return Terms({})

    with pytest.raises(TypeError if group.rank() else ValueError, match="q is a list"):
        agree(peers_of(group), "f", check)
