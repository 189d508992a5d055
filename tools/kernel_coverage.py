"""Which kernels a sanitizer must have seen, and which a run did load."""

import json
import re
from typing import NamedTuple

from tools.environment import PYTHON, output

RECORDING = {"TILESIEVE_COMPILE_LOG": "1"}  # operators load a kernel just before its first launch

# The family whose tests answer for a kernel, by the first of these that its name starts with.
_OWNERS = {
    "attention_warp_to_": "neighborhood",
    "mask_bounds.selection": "parallel",
    "mask_count_tiles": "parallel",
    "attention_": "attention",
    "decode": "attention",
    "mask_": "attention",
    "moe_": "moe",
    "norm_": "norm",
    "parallel_": "parallel",
}
# Their few variants differ in their code, so each counts. For the others, any dtype, size and mask will do.
_EVERY_VARIANT = ("mask_", "moe_")
_LOADED = re.compile(r"tilesieve: (\S+) for sm_\w+ (?:compiled|read from)")


class Kernel(NamedTuple):
    name: str
    function: str  # the __global__ one

    def __str__(self) -> str:
        return f"{self.name} ({self.function})"


def _counted_name(name: str) -> str:
    return name if name.startswith(_EVERY_VARIANT) else name.partition(".")[0]


def kernel_of(name: str, entry: str) -> Kernel:
    return Kernel(_counted_name(name), entry.partition("<")[0].rpartition(":")[2])


def family_of(kernel: Kernel) -> str:
    return next(family for prefix, family in _OWNERS.items() if kernel.name.startswith(prefix))


def listed(architecture: str) -> set[Kernel]:
    program = (
        "import json, sys; sys.modules['torch'] = None; from tilesieve._kernels import kernel_specs\n"
        f"print(json.dumps([(spec.name, spec.entry) for spec in kernel_specs({architecture!r})]))"
    )
    return {kernel_of(name, entry) for name, entry in json.loads(output(PYTHON, "-c", program))}


def unreached(kernels: set[Kernel], log: str) -> list[Kernel]:
    """`log` is the output of programs that ran with `RECORDING`."""
    _, *parts = _LOADED.split(log)
    loaded = {
        (_counted_name(name), symbol)
        for name, report in zip(parts[::2], parts[1::2], strict=True)
        for symbol in re.findall(r"entry function '(\w+)'", report)  # a header may define several
    }

    def is_loaded(kernel: Kernel) -> bool:
        mangled = f"{len(kernel.function)}{kernel.function}"
        return any(name == kernel.name and mangled in symbol for name, symbol in loaded)

    return sorted(kernel for kernel in kernels if not is_loaded(kernel))
