import fcntl
import importlib.util
import os
import shlex

import pytest
import torch

import initcheck
from backends import GPU_BACKENDS, use
from distributed.ranks import Ranks
from tilesieve._native import library

pytest.register_assert_rewrite(
    "attention.harness", "moe.harness", "moe.reference", "neighborhood.harness", "norm.harness"
)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, rather than skip, without a GPU")
    parser.addoption("--require-paddle", action="store_true", help="fail, rather than skip, without Paddle")
    parser.addoption("--sanitizer", help="the tool of compute-sanitizer's that this run is under")


def pytest_configure(config):
    config.addinivalue_line("markers", "seeded: a random comparison with a reference; see tests/seeds.py")
    if config.getoption("--require-gpu") and not torch.cuda.is_available():
        raise pytest.UsageError(f"PyTorch {torch.__version__} sees no GPU")
    if config.getoption("--require-paddle") and not importlib.util.find_spec("paddle"):
        raise pytest.UsageError("Paddle is not installed")
    # Parallel workers share the CPUs; more threads than CPUs makes PyTorch's pool crawl.
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and item.get_closest_marker("seeded"):
        rerun = f"python -m pytest {shlex.quote(item.nodeid)}"
        report.sections.append((f"seed {item.callspec.params['seed']}", f"To run this case again: {rerun}"))
    return report


@pytest.fixture
def under_initcheck(request):
    return request.config.getoption("--sanitizer") == "initcheck"


@pytest.fixture(autouse=True)
def _leave_scratch_to_initcheck(under_initcheck, monkeypatch):
    if not under_initcheck:
        yield
        return
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    with initcheck.prefilled():
        yield


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """For `on_ranks`."""
    processes = Ranks(tmp_path_factory)
    yield processes
    processes.stop()


@pytest.fixture
def debug_switch(request):
    """Turns TILESIEVE_DEBUG on for one test, or off if it is parametrised with False."""
    before = library().debug_enabled()
    library().set_debug_enabled(getattr(request, "param", True))
    yield
    library().set_debug_enabled(before)


@pytest.fixture(params=["cpu", *GPU_BACKENDS])
def backend(request):
    """The device: the CPU, the GPU as it chooses, and the GPU with its warp-level kernels forced."""
    yield from use(request.param)


@pytest.fixture(params=GPU_BACKENDS)
def gpu_backend(request):
    yield from use(request.param)


@pytest.fixture(autouse=True)
def _return_gpu_memory():
    """Parallel workers share one GPU, so none may keep the gigabytes that a large reference took."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture
def most_of_the_gpu(tmp_path_factory):
    """Lets parallel workers take turns with tests that need tens of gigabytes."""
    with (tmp_path_factory.getbasetemp().parent / "tilesieve-gpu-memory.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if torch.cuda.get_device_properties().total_memory < 60e9:
            pytest.skip("needs a GPU with 60 GB")
        yield
        torch.cuda.empty_cache()
