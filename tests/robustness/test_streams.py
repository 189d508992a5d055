"""Several streams at once. Each family's own tests show that its work goes to the current one."""

from functools import partial

import pytest
import torch

from attention.harness import CYCLES_PER_MILLISECOND
from robustness.together import together
from robustness.workloads import FAMILIES, each_family, make
from tilesieve.nn import Workspace

pytestmark = pytest.mark.gpu


def queue_on_a_new_stream(workload):
    """Behind a pause, so that the streams' kernels all become ready together."""
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100 * CYCLES_PER_MILLISECOND)
        return [workload.run() for _ in range(4)]


def check_on_streams(workloads, *, threaded):
    for workload in workloads:
        workload.run()  # loading a kernel would outlast the pause
    torch.cuda.synchronize()
    jobs = [partial(queue_on_a_new_stream, workload) for workload in workloads]
    results = together(jobs) if threaded else [job() for job in jobs]
    torch.cuda.synchronize()
    for workload, runs in zip(workloads, results, strict=True):
        for each in runs:
            workload.check(each)


@each_family
@pytest.mark.parametrize("threaded", [False, True], ids=["one thread", "a thread each"])
def test_streams_share_an_operator_and_a_workspace(family, threaded):
    workspace = Workspace()
    check_on_streams(
        [make(family, "cuda", seed, workspace=workspace) for seed in range(3)], threaded=threaded
    )


def test_a_stream_for_each_family():
    workspace = Workspace()
    check_on_streams([make(family, "cuda", workspace=workspace) for family in FAMILIES], threaded=True)
