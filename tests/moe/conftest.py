import pytest

from backends import use

pytest.register_assert_rewrite("moe.harness", "moe.reference")

GPU_TILES = [
    pytest.param((name, width), id=f"{name}-{width}", marks=pytest.mark.gpu)
    for name, widths in {"cuda": (48, 96, 192), "warp-level": (16, 32, 64)}.items()
    for width in widths
]


def _use_tile(name, width):
    for device in use(name):
        yield device, width


@pytest.fixture(params=[pytest.param(("cpu", 64), id="cpu"), *GPU_TILES])
def tile(request):
    """A device and a width, for each tile of tokens that each back end has. See `harness.tiled_case`."""
    yield from _use_tile(*request.param)


@pytest.fixture(params=GPU_TILES)
def gpu_tile(request):
    yield from _use_tile(*request.param)
