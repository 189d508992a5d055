"""The back ends that a device offers, the switches that select each, and its cases."""

import subprocess
import sys
from typing import NamedTuple

import torch

from tilesieve._native import library
from tilesieve._selftest import attention, expert_layers, expert_products, norms, quantizers
from tilesieve._selftest.results import Case

NATIVE = "native-fp4"
_NATIVE_FP4_USE = {NATIVE: "forced", "emulated-fp4": "emulated"}


class Backend(NamedTuple):
    name: str
    device: str

    def prepare(self) -> list[Case]:
        """Select this back end for the whole process, whatever the environment says."""
        if self.device != "cpu":
            torch.cuda.set_device(self.device)
            library().set_warp_level_forced(self.name == "warp-level")
            library().set_native_fp4_use(_NATIVE_FP4_USE.get(self.name, "off"))
        return self.cases()

    def synchronize(self) -> None:
        if self.device != "cpu":
            torch.cuda.synchronize(self.device)

    def cases(self) -> list[Case]:
        device = self.device
        if self.name == "decoding":
            return attention.decoding_cases(device)
        native_order = self.name in _NATIVE_FP4_USE
        every_tile = self.name != "cpu"
        w4a4 = [
            *quantizers.cases(device, against_cpu=self.name != "cpu"),
            *expert_products.cases(device, native_order=native_order, every_tile=every_tile),
            *expert_layers.cases(device, quantized=True, native_order=native_order, every_tile=every_tile),
        ]
        if native_order:
            return w4a4
        return [
            *attention.masked_cases(device),
            *attention.neighborhood_cases(device, small_windows=self.name != "hopper"),
            *(attention.decoding_cases(device) if self.name == "cpu" else []),
            *norms.cases(device),
            *expert_layers.cases(device, quantized=False, native_order=False, every_tile=every_tile),
            *w4a4,
        ]


def offered(gpu: int | None) -> list[Backend]:
    """The native kernels come last: they are the likeliest to leave the GPU in a bad state."""
    names = []
    if gpu is not None:
        names += ["hopper"] if torch.cuda.get_device_capability(gpu) == (9, 0) else []
        names += ["warp-level", "decoding", "emulated-fp4"]
        names += [NATIVE] if _has_native_fp4(gpu) else []
    return [Backend("cpu", "cpu"), *(Backend(name, f"cuda:{gpu}") for name in names)]


def _has_native_fp4(gpu: int) -> bool:
    """Asking takes a CUDA context, which in exclusive-process mode would shut our children out."""
    program = (
        "import sys; sys.modules['torch'] = None\n"  # which saves seconds
        f"from tilesieve._native import library; print(library().moe_has_native_fp4({gpu}))"
    )
    asked = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    if asked.returncode != 0:
        reason = asked.stderr.strip().rpartition("\n")[2] or f"status {asked.returncode}"
        raise RuntimeError(f"cuda:{gpu} cannot be used: {reason}")
    return asked.stdout.split()[-1] == "True"
