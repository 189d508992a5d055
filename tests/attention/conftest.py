import fcntl

import pytest
import torch

pytest.register_assert_rewrite("attention.harness")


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
