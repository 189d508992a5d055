"""What a bug ticket needs to know about this installation, and what it must not."""

import ctypes
import getpass
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

import tilesieve
from tilesieve._native import toolchain

# By name, since other variables may hold secrets.
_SETTINGS = ("NATIVE_FP4", "WARP_LEVEL", "DEBUG", "LINE_INFO", "CACHE_DIR", "NVRTC", "CUDA_INCLUDE")


def describe() -> dict[str, str]:
    """The facts that need no framework."""
    names = (f"TILESIEVE_{name}" for name in _SETTINGS)
    settings = " ".join(f"{name}={os.environ[name]}" for name in names if os.environ.get(name))
    return {
        "Tilesieve": tilesieve.__version__,
        "Python": platform.python_version(),
        "NVRTC": _nvrtc_version(),
        "Driver": _driver_version(),
        "OS": platform.platform(),
        "Settings": settings or "none",
    }


def _nvrtc_version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    try:
        ctypes.CDLL(toolchain()[0]).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    except (AttributeError, OSError, RuntimeError) as error:
        return f"unusable: {error}"
    return f"{major.value}.{minor.value}"


def _driver_version() -> str:
    facts, cuda = [], ctypes.c_int()
    with suppress(OSError):
        facts += re.findall(r"\b\d{3}\.[\d.]+", Path("/proc/driver/nvidia/version").read_text())[:1]
    with suppress(OSError):
        if ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(cuda)) == 0:
            facts.append(f"CUDA {cuda.value // 1000}.{cuda.value % 1000 // 10}")
    return ", ".join(facts) or "not found"


def anonymous(text: str) -> str:
    """Take the home folder and the user's name out of paths. Elsewhere the name may be an ordinary word."""
    with suppress(RuntimeError):  # there is no home
        if (home := Path.home()).name:
            text = re.sub(rf"(?<![\w/]){re.escape(str(home))}(?![\w.-])", "~", text)
    with suppress(KeyError, OSError):  # the user has no name
        name = re.compile(rf"(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])")
        text = re.sub(r"/\S+", lambda path: name.sub("USER", path[0]), text)
    return text
