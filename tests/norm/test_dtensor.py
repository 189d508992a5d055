"""DTensors, sequence parallelism and FSDP2."""

import subprocess
import sys

import torch.multiprocessing

from norm.dtensor_ranks import run_rank


def test_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(run_rank, args=(tmp_path / "store",), nprocs=2)


def test_others_do_not_pay_for_importing_dtensor():
    program = """
import sys, torch, tilesieve
tilesieve.nn.RMSNorm(8, device="meta")(torch.ones(8, device="meta"))
assert "torch.distributed.tensor" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
