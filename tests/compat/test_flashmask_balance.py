import numpy as np
import pytest
import torch

from compat.flashmask_over_ranks import SCENARIOS, causal_documents
from distributed.ranks import on_ranks
from tilesieve import masks
from tilesieve.compat.flashmask import cp_balance


@pytest.mark.parametrize("scenario", SCENARIOS)
@on_ranks(2, 3)
def test_over_ranks(group, scenario):
    scenario(torch, group, group.rank(), group.size())


def two_heads(device):
    """[2, 2, 1024, 2]"""
    layouts = [1024], [256, 768], [512, 512], [128] * 8
    return (
        torch.tensor(np.concatenate([causal_documents(each) for each in layouts]))
        .view(2, 2, -1, 2)
        .to(device)
    )


def test_weights_count_the_tiles_with_a_visible_pair(device):
    indices = two_heads(device)
    tiles = masks.intervals(indices).to_dense().view(2, 2, 8, 128, 8, 128).any(5).any(3)
    weights = tiles.view(2, 2, 4, 16).sum((0, 3))
    workload = cp_balance.get_q_workload(indices, 256, 128, 128)
    assert (workload.dtype, workload.device) == (torch.int32, indices.device)
    assert workload.tolist() == [[[[w, chunk] for chunk, w in enumerate(head)] for head in weights.tolist()]]


@pytest.mark.parametrize(("ranks", "chunk"), [(2, 256), (3, 128)])
def test_a_local_mask_is_its_rows_against_the_keys_in_rank_order(device, ranks, chunk):
    indices = torch.cat([two_heads(device), torch.randint(-9, 1100, (2, 2, 1024, 2)).to(device).int()], 3)
    indices = indices[..., [0, 2, 3, 1]]
    indices[0, 0, 5] = torch.tensor([9, 2**31 - 1, -(2**31), 3])
    visible = masks.intervals(indices).to_dense()
    for rank in range(ranks):
        local, buckets = cp_balance.balance_flashmask_input(indices, ranks, rank, chunk)
        tokens = [[c * chunk + i for _, c in bucket for i in range(chunk)] for bucket in buckets]
        order = [token for each in tokens for token in each]
        assert sorted(order) == list(range(1024))  # though there are two heads
        got = masks.intervals(local, query_length=len(tokens[rank])).to_dense()
        assert got.equal(visible[:, :, tokens[rank]][..., order])


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_assignments(convert):
    tasks = convert([(weight, 10 + index) for index, weight in enumerate([8, 7, 6, 5, 4, 0])])
    greedy = [[(8, 10), (5, 13), (4, 14)], [(7, 11), (6, 12), (0, 15)]]
    assert cp_balance.assign_tasks_heap(tasks, 2) == (greedy, [17, 13], 3)
    assert cp_balance.assign_tasks_ipo(tasks, 2)[1] == [15, 15]
    assert cp_balance.assign_tasks_heap(tasks[:0], 2) == ([[], []], [0, 0], 0)


def test_the_maps_serve_any_number_of_chunks_a_rank():
    buckets = [[(0, chunk) for chunk in chunks] for chunks in ([0, 3, 5], [1, 2, 4])]
    assert cp_balance.get_send_dict(buckets, 2, 1) == {0: [0, 2], 1: [1]}
    assert cp_balance.get_recv_dict(buckets[0], 2) == {0: [0], 1: [1, 2]}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: cp_balance.balance_flashmask_input(x, 2, 0), "must divide the 1024 tokens, got 2048"),
        (lambda x: cp_balance.balance_flashmask_input(x, 2, 0, 64), "multiple of 128"),
        (lambda x: cp_balance.balance_flashmask_input(x, 2, 2, 128), "cp_rank is 2"),
        (lambda x: cp_balance.balance_flashmask_input(x.long(), 2, 0, 128), "int32"),
        (lambda x: cp_balance.indices_rerank_cuda(x, [0, 0], 512), "each of the 2 chunks once"),
        (lambda x: cp_balance.indices_to_chunks_cuda(x, [1, 1], 512), "distinct chunks"),
        (lambda x: cp_balance.assign_tasks_heap([1, 2], 2), "tasks must be"),
        (lambda x: cp_balance.assign_tasks_heap([(1, 2)], 0), "rank"),
        (lambda x: cp_balance.get_send_dict([[(0, 0)], []], 2, 0), "equally many"),
        (lambda x: cp_balance.get_recv_dict([(0, 2)], 2), "holds chunk 2"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(two_heads("cpu"))
