"""After a call that ran out of memory, the same objects give right results again."""

import contextlib
import gc
import itertools
from unittest import mock

import pytest
import torch

import tilesieve
from robustness.workloads import each_family, make
from tilesieve.nn import Workspace


@contextlib.contextmanager
def memory_for(allocations):
    """Every later request of the operators' fails."""
    count = itertools.count()

    def limited(allocate):
        def call(*arguments, **options):
            if next(count) >= allocations:
                raise torch.OutOfMemoryError("planted")
            return allocate(*arguments, **options)

        return call

    with (
        mock.patch.object(torch.Tensor, "new_empty", limited(torch.Tensor.new_empty)),
        mock.patch("torch.empty", limited(torch.empty)),
        mock.patch("tilesieve.torch._norm_operators.empty_like", limited(torch.empty_like)),
    ):
        yield


@each_family
def test_any_one_allocation_may_fail(device, family):
    """The larger problem fails, among other places, while the workspace is growing."""
    for allocations in itertools.count():
        workspace = Workspace()
        small, large = (make(family, device, seed, workspace=workspace) for seed in (0, 3))
        small.run()
        try:
            with memory_for(allocations):
                results = large.run()
        except torch.OutOfMemoryError:
            small.check(small.run())
            large.check(large.run())
        else:
            break
    assert allocations > 0, "the operator allocates in some other way, so nothing failed"
    large.check(results)


@contextlib.contextmanager
def full_gpu():
    """This process gets no more memory from the driver, and what PyTorch has cached is all in use."""
    ballast = []
    gc.collect()  # or it might free memory in the middle of the call
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-9)
    try:
        for power in range(30, 8, -1):
            with contextlib.suppress(torch.OutOfMemoryError):
                while True:
                    ballast.append(torch.empty(2**power, dtype=torch.uint8, device="cuda"))
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
@each_family
def test_a_gpu_that_is_full(family):
    workspace = Workspace()
    small, large = (make(family, "cuda", seed, workspace=workspace) for seed in (0, 3))
    first = small.run()
    with full_gpu(), pytest.raises(torch.OutOfMemoryError):
        large.run()
    for workload, results in (small, first), (large, large.run()), (small, small.run()):
        workload.check(results)


def test_a_result_larger_than_the_hosts_address_space():
    x = torch.ones(1, 1, 1, 1024).expand(2**15, 2**15, 1, -1)
    v = x[:, :1, :, :1].expand(-1, -1, -1, 2**16)
    with pytest.raises(RuntimeError, match="allocate memory"):
        tilesieve.attention(x, x[:, :1], v)
    workload = make("attention", "cpu")
    workload.check(workload.run())
