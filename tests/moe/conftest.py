import pytest

from backends import FP4_BACKENDS, FP4_USES, GPU_BACKENDS, use

WIDTHS = {
    "cuda": (48, 96, 192),
    "warp-level": (16, 32, 64),
    "native": (16, 64, 128),  # sm_100 takes the first in tiles of 32
    "emulated": (16, 64, 128),
}
GPU_TILES = [
    pytest.param((name, width), id=f"{name}-{width}", marks=pytest.mark.gpu)
    for name, widths in WIDTHS.items()
    for width in widths
]


def _use(request, name):
    parameters = request.node.callspec.params
    if name in FP4_USES and parameters.get("quantize") is False:
        pytest.skip("the FP4 instructions need quantised activations")
    return use(name)


@pytest.fixture(params=["cpu", *GPU_BACKENDS, *FP4_BACKENDS])
def backend(request):
    yield from _use(request, request.param)


@pytest.fixture(params=[*GPU_BACKENDS, *FP4_BACKENDS])
def gpu_backend(request):
    yield from _use(request, request.param)


def _use_tile(request, name, width):
    for device in _use(request, name):
        yield device, width


@pytest.fixture(params=[pytest.param(("cpu", 64), id="cpu"), *GPU_TILES])
def tile(request):
    """A device and a width, for each tile of tokens that each back end has. See `harness.tiled_case`."""
    yield from _use_tile(request, *request.param)


@pytest.fixture(params=GPU_TILES)
def gpu_tile(request):
    yield from _use_tile(request, *request.param)
