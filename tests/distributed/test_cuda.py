"""What only a GPU shows: NCCL, transfers beside kernels, and the joining kernel."""

import json
import math

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

import tilesieve
from distributed.ranks import join, on_ranks, start
from tilesieve._native import library
from tilesieve.distributed import BalancedMask

pytestmark = pytest.mark.gpu


def _over_nccl(store):
    join(store, 0, 1, backend="nccl")
    group = dist.group.WORLD
    mask = tilesieve.masks.documents([700, 300], device="cuda")
    balanced = BalancedMask(mask, group)
    x = torch.randn(3, 1, 1000, 2, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    ours = balanced.gather(tilesieve.attention(*balanced.scatter(x, 2), balanced, group=group))
    plain = tilesieve.attention(*x, mask)
    assert torch.equal(ours, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(out, x, x[0]) for out in (ours, plain)), atol=1e-2, rtol=1e-2
    )
    grid = x.detach().unflatten(2, (25, 40))
    ours = tilesieve.neighborhood_attention(*grid, window=17, group=group)
    assert torch.equal(ours, tilesieve.neighborhood_attention(*grid, window=17))
    dist.destroy_process_group()


def test_nccl_at_world_size_one(tmp_path):
    process = start(_over_nccl, tmp_path / "store")
    process.join(100)
    assert process.exitcode == 0


@on_ranks(2)
def test_a_trace_shows_transfers_beside_attention(group, tmp_path):
    q = torch.randn(1, 32768, 32, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    k, v = torch.randn(2, 1, 32768, 1, 128, dtype=torch.bfloat16, device="cuda")
    tilesieve.attention(q, k, v, group=group).backward(q)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        tilesieve.attention(q, k, v, group=group).backward(q)
        torch.cuda.synchronize()
    trace.export_chrome_trace(str(path := tmp_path / f"{group.rank()}.json"))
    events = [
        each
        for each in json.loads(path.read_text())["traceEvents"]
        if each.get("cat") in ("kernel", "gpu_memcpy")
    ]
    copies = [each for each in events if each["args"].get("bytes", 0) >= k.nbytes]
    for name in "sm90_forward", "sm90_backward":
        assert any(
            copy["args"]["stream"] != kernel["args"]["stream"]
            and max(copy["ts"], kernel["ts"]) < min(copy["ts"] + copy["dur"], kernel["ts"] + kernel["dur"])
            for kernel in events
            if name in kernel["name"]
            for copy in copies
        ), f"no transfer overlaps {name}"


@pytest.mark.sanitize
@pytest.mark.parametrize("size", [16, 3])
def test_joins_give_what_the_cpu_does(size):
    out, part = torch.randn(2, 130, 2, size), torch.randn(256, 2, 2, size).bfloat16().transpose(0, 1)
    lse, part_lse = torch.randn(2, 2, 130), torch.randn(2, 2, 256)
    lse[:, 0, :50] = part_lse[:, :, 130:200] = -math.inf
    on_cpu = [out, lse, part, part_lse, torch.tensor([[1, -1], [0, 1]], dtype=torch.int32)]
    on_gpu = [x.cuda() for x in on_cpu]
    for tensors in on_cpu, on_gpu:
        library().parallel_merge(*tensors)
        library().parallel_add(*tensors[::2])
    torch.testing.assert_close(on_gpu[:2], on_cpu[:2], check_device=False)
