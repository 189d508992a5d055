"""The machine that a benchmark runs on."""

import platform
import re
from datetime import date
from pathlib import Path

import torch

import tilesieve
from tilesieve.bench._results import Machine

ARCHITECTURE = "sm_90a"


def served_gpu() -> str | None:
    """The name of the current GPU, if there is one and Tilesieve has kernels for it."""
    if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0):
        return torch.cuda.get_device_name()
    return None


def describe() -> Machine:
    gpu = served_gpu()
    versions = {"Tilesieve": tilesieve.__version__, "PyTorch": str(torch.__version__)}
    if gpu:
        versions |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())  # Arm gives none
    return Machine(
        date=date.today().isoformat(),
        gpu=gpu,
        cpu=model[1] if model else platform.machine(),
        cpu_threads=torch.get_num_threads(),
        versions=versions,
    )
