import os

import pytest
import torch

from tilesieve._native import library


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, rather than skip, without a GPU")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not torch.cuda.is_available():
        raise pytest.UsageError(f"PyTorch {torch.__version__} sees no GPU")
    # Parallel workers share the CPUs; more threads than CPUs makes PyTorch's pool crawl.
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def debug_switch(request):
    """Turns TILESIEVE_DEBUG on for one test, or off if it is parametrised with False."""
    before = library().debug_enabled()
    library().set_debug_enabled(getattr(request, "param", True))
    yield
    library().set_debug_enabled(before)
