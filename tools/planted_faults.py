"""`python -m tools.planted_faults TOOL ARCH` launches a kernel with a fault that the tool must report."""

import ctypes
import sys

from tilesieve._kernels import KernelSpec, compile_kernel

KERNEL = "tilesieve_planted"
_THREADS = 64
# `words` has one for each thread, of which none is written yet.
FAULTS = {
    "memcheck": "words[threadIdx.x] = words[threadIdx.x + 1];",
    "racecheck": "__shared__ volatile unsigned word; word = threadIdx.x; words[threadIdx.x] = word;",
    "initcheck": "words[threadIdx.x] += 1;",
    "synccheck": "words[threadIdx.x] = 0; __syncwarp((1u << blockDim.x / 4) - 1); words[threadIdx.x] = 1;",
}


def cubin(tool: str, architecture: str) -> bytes:
    source = f'extern "C" __global__ void {KERNEL}(volatile unsigned* words) {{ {FAULTS[tool]} }}'
    return compile_kernel(KernelSpec(f"planted_{tool}", source, KERNEL), architecture).cubin


def _launch(tool: str, architecture: str) -> None:
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if status := driver[name](*arguments):
            raise SystemExit(f"{name} failed with CUDA error {status}")

    context, module, kernel, words = (ctypes.c_void_p() for _ in range(4))
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuModuleLoadData", ctypes.byref(module), cubin(tool, architecture))
    call("cuModuleGetFunction", ctypes.byref(kernel), module, KERNEL.encode())
    call("cuMemAlloc_v2", ctypes.byref(words), ctypes.c_size_t(4 * _THREADS))
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(words))
    call("cuLaunchKernel", kernel, 1, 1, 1, _THREADS, 1, 1, 0, None, arguments, None)
    driver.cuCtxSynchronize()  # fails if the tool has ended the kernel


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # saves seconds
    _launch(*sys.argv[1:])
