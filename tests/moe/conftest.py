import pytest
import torch

from tilesieve._native import library

pytest.register_assert_rewrite("moe.harness", "moe.reference")

GPU_BACKENDS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "warp-level")]
GPU_TILES = [
    pytest.param((name, width), id=f"{name}-{width}", marks=pytest.mark.gpu)
    for name, widths in {"cuda": (48, 96, 192), "warp-level": (16, 32, 64)}.items()
    for width in widths
]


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


def _use_tile(name, width):
    for device in _use(name):
        yield device, width


@pytest.fixture(params=[pytest.param(("cpu", 64), id="cpu"), *GPU_TILES])
def tile(request):
    """A device and a width, for each tile of tokens that each back end has. See `harness.tiled_case`."""
    yield from _use_tile(*request.param)


@pytest.fixture(params=GPU_TILES)
def gpu_tile(request):
    yield from _use_tile(*request.param)
