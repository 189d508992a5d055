"""What a process does before and after it forks. PyTorch's own limits on forking are kept out of the way."""

import contextlib
import multiprocessing
from functools import partial
from unittest import mock

import torch


@contextlib.contextmanager
def driver_left_alone():
    """Asking the runtime for the number of GPUs, and not NVML, initialises the driver for good."""
    with (
        mock.patch("torch._C._cuda_getDeviceCount", side_effect=AssertionError("CUDA was initialised")),
        mock.patch("torch.cuda._device_count_nvml", return_value=1),
    ):
        yield


def in_a_child(function):
    child = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    child.start()
    child.join(45)
    assert child.exitcode == 0, "the child hangs" if child.exitcode is None else "the child failed"


def fork_after_import_and_cpu_use(device):
    with driver_left_alone():
        from robustness.workloads import use_every_family
        from tilesieve.nn import Workspace

    workspace = Workspace()
    use = partial(use_every_family, workspace=workspace)
    # Neither OpenMP's threads nor autograd's survive a fork, so only our own code gets several.
    torch.set_num_threads(1)
    with mock.patch("torch.get_num_threads", return_value=3):
        in_a_child(partial(use, device, backward=device != "cpu"))
        with driver_left_alone():
            use("cpu", backward=False)
        with workspace._lend(1, torch.empty(0)):  # as if another thread were in the middle of a call
            in_a_child(partial(use, device))
