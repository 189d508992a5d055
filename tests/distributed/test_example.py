"""examples/context_parallel.py under torchrun."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "context_parallel.py"


def losses(ranks, *flags):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    command = [*launcher, EXAMPLE, "--tokens=1000", "--steps=3", *flags]
    run = subprocess.run(command, env=loopback, capture_output=True, text=True, timeout=110, check=False)
    assert run.returncode == 0, run.stderr
    return [float(loss) for loss in re.findall(r"loss (\S+)", run.stdout)]


def test_two_ranks_train_as_one_does():
    alone = losses(1, "--cpu")
    assert alone[2] < alone[1] < alone[0]
    assert losses(2, "--cpu") == pytest.approx(alone, abs=2e-4)


@pytest.mark.gpu
def test_it_trains_over_nccl():
    first, _, last = losses(1)
    assert last < first
