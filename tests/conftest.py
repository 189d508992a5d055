import os

import pytest
import torch

from tilesieve._native import library


def pytest_configure():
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
def debug_switch():
    """Turns TILESIEVE_DEBUG on for one test."""
    before = library().debug_enabled()
    library().set_debug_enabled(True)
    yield
    library().set_debug_enabled(before)
