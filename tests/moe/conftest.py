import pytest
import torch

from tilesieve._native import library

pytest.register_assert_rewrite("moe.harness", "moe.reference")

GPU_BACKENDS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "warp-level")]


def _use(name):
    before = library().warp_level_forced()
    library().set_warp_level_forced(before or name == "warp-level")
    yield "cpu" if name == "cpu" else "cuda"
    library().set_warp_level_forced(before)
    # Parallel workers share one GPU, so none may keep the gigabytes that a large case took.
    if name != "cpu" and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture(params=["cpu", *GPU_BACKENDS])
def backend(request):
    """The device: the CPU, the GPU as it chooses, and the GPU with its warp-level kernels forced."""
    yield from _use(request.param)


@pytest.fixture(params=GPU_BACKENDS)
def gpu_backend(request):
    yield from _use(request.param)
