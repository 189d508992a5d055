"""Loads the C++ library and tells it where the compiler and the sources are."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

BUNDLE = Path(__file__).with_name("_bundle")


def version() -> str:
    return (BUNDLE / "version").read_text().strip()


@functools.cache
def library() -> Any:
    """The functions exported by src/ffi, as attributes."""
    with _driver_left_alone():
        import tvm_ffi  # slow, because it imports PyTorch where there is one

    tvm_ffi.register_error("NotImplementedError", NotImplementedError)
    module = tvm_ffi.load_module(BUNDLE / "libtilesieve.so")
    module.set_toolchain_locator(toolchain)
    return module


@functools.cache
def toolchain() -> tuple[str, str, str]:
    """NVRTC, the folder of CUDA's headers, and the folder of our sources."""
    nvrtc = os.environ.get("TILESIEVE_NVRTC") or _find_nvrtc()
    return nvrtc, os.environ.get("TILESIEVE_CUDA_INCLUDE") or _find_cuda_headers(), str(BUNDLE)


@contextlib.contextmanager
def _driver_left_alone() -> Iterator[None]:
    """tvm-ffi asks PyTorch if there is a GPU. Unless NVML answers, no child forked later can use one."""
    switch = "PYTORCH_NVML_BASED_CUDA_CHECK"
    was_set = switch in os.environ
    os.environ.setdefault(switch, "1")
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(switch, None)


def _find_nvrtc() -> str:
    from cuda import pathfinder

    try:
        return str(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    except pathfinder.DynamicLibNotFoundError as error:
        raise RuntimeError(
            "Tilesieve compiles its GPU kernels with NVRTC, which was not found. Install a CUDA build of "
            "PyTorch, or `pip install nvidia-cuda-nvrtc`, or set TILESIEVE_NVRTC to the path of libnvrtc."
        ) from error


def _find_cuda_headers() -> str:
    from cuda import pathfinder

    folder = pathfinder.find_nvidia_header_directory("cudart")
    if folder is None:
        raise RuntimeError(
            "Tilesieve's GPU kernels need the CUDA headers, which were not found. Install a CUDA build of "
            "PyTorch, or `pip install nvidia-cuda-runtime`, or set TILESIEVE_CUDA_INCLUDE to their folder."
        )
    return str(folder)
