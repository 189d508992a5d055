"""NATTEN's process-wide switches and probes. The getters remember what was set; no kernel reads them."""

import warnings
from dataclasses import dataclass
from enum import Enum

import torch

__all__ = [
    "allow_flex_compile",
    "allow_flex_compile_backprop",
    "are_deterministic_algorithms_enabled",
    "disable_autotuner",
    "disable_flex_compile",
    "disable_flex_compile_backprop",
    "disable_fused_na",
    "disable_gemm_na",
    "disable_tf32",
    "disable_tiled_na",
    "enable_fused_na",
    "enable_gemm_na",
    "enable_tf32",
    "enable_tiled_na",
    "get_memory_usage_preference",
    "has_bfloat",
    "has_cuda",
    "has_fna",
    "has_fp32_gemm",
    "has_fp64_gemm",
    "has_fused_na",
    "has_gemm",
    "has_half",
    "has_tf32_gemm",
    "is_autotuner_enabled",
    "is_autotuner_enabled_for_backward",
    "is_autotuner_enabled_for_forward",
    "is_autotuner_thorough_for_backward",
    "is_autotuner_thorough_for_forward",
    "is_flex_compile_allowed",
    "is_flex_compile_backprop_allowed",
    "is_fna_enabled",
    "is_fused_na_enabled",
    "is_kv_parallelism_in_fused_na_enabled",
    "is_memory_usage_default",
    "is_memory_usage_strict",
    "is_memory_usage_unrestricted",
    "set_memory_usage_preference",
    "use_autotuner",
    "use_deterministic_algorithms",
    "use_fna",
    "use_fused_na",
    "use_gemm_na",
    "use_kv_parallelism_in_fused_na",
    "use_tf32_in_gemm_na",
    "use_tiled_na",
]


class MemoryUsagePreference(Enum):
    Default = 0
    Strict = 1
    Unrestricted = 2


@dataclass
class _Switches:
    memory_usage: MemoryUsagePreference = MemoryUsagePreference.Default
    kv_parallelism: bool = True
    deterministic: bool = False
    flex_compile: bool = False
    flex_compile_backprop: bool = False
    fused: bool = True


class NattenContext:
    _switches = _Switches()

    @staticmethod
    def reset() -> None:
        """Restore every switch's default."""
        NattenContext._switches = _Switches()


def set_memory_usage_preference(pref: str = "default") -> None:
    by_name = {each.name.lower(): each for each in MemoryUsagePreference}
    if pref not in by_name:
        raise ValueError(f"pref is {pref!r}, but must be one of {', '.join(by_name)}")
    NattenContext._switches.memory_usage = by_name[pref]


def get_memory_usage_preference() -> MemoryUsagePreference:
    return NattenContext._switches.memory_usage


def is_memory_usage_default() -> bool:
    return get_memory_usage_preference() is MemoryUsagePreference.Default


def is_memory_usage_strict() -> bool:
    return get_memory_usage_preference() is MemoryUsagePreference.Strict


def is_memory_usage_unrestricted() -> bool:
    return get_memory_usage_preference() is MemoryUsagePreference.Unrestricted


def use_deterministic_algorithms(mode: bool = True) -> None:
    """As in NATTEN, only `torch.use_deterministic_algorithms` changes what the kernels do."""
    NattenContext._switches.deterministic = mode


def are_deterministic_algorithms_enabled() -> bool:
    return NattenContext._switches.deterministic


def use_kv_parallelism_in_fused_na(mode: bool = True) -> None:
    if mode and torch.are_deterministic_algorithms_enabled():
        warnings.warn(
            "KV parallelism is left as it is, since PyTorch is set to be deterministic", stacklevel=2
        )
    elif mode and are_deterministic_algorithms_enabled():
        raise RuntimeError("KV parallelism cannot be turned on after natten.use_deterministic_algorithms()")
    else:
        NattenContext._switches.kv_parallelism = mode


def is_kv_parallelism_in_fused_na_enabled() -> bool:
    return NattenContext._switches.kv_parallelism


def allow_flex_compile(mode: bool = True, backprop: bool = False) -> None:
    NattenContext._switches.flex_compile = mode
    allow_flex_compile_backprop(mode and backprop)


def allow_flex_compile_backprop(mode: bool = True) -> None:
    NattenContext._switches.flex_compile_backprop = mode


def disable_flex_compile() -> None:
    allow_flex_compile(False)


def disable_flex_compile_backprop() -> None:
    allow_flex_compile_backprop(False)


def is_flex_compile_allowed() -> bool:
    return NattenContext._switches.flex_compile


def is_flex_compile_backprop_allowed() -> bool:
    return NattenContext._switches.flex_compile_backprop


# The rest is from NATTEN 0.17 and earlier.


def use_fused_na(mode: bool = True, kv_parallel: bool = True, use_flex_attention: bool = False) -> None:
    """The modules use the fused kernel either way, unless they drop attention weights."""
    NattenContext._switches.fused = mode


def enable_fused_na() -> None:
    use_fused_na(True)


def disable_fused_na() -> None:
    use_fused_na(False)


def is_fused_na_enabled() -> bool:
    return NattenContext._switches.fused


def has_cuda() -> bool:
    return torch.cuda.is_available()


def _on_every_device(device_index: object = None) -> bool:
    """True: Tilesieve has this on the CPU and on every GPU that it serves."""
    return True


def _no_effect(*args: object, **kwargs: object) -> None:
    """Does nothing: Tilesieve chooses its own kernels."""


def _no_autotuner() -> bool:
    """False: Tilesieve picks tiles by counting work, not by timing."""
    return False


use_fna, is_fna_enabled = use_fused_na, is_fused_na_enabled

has_fused_na = has_fna = has_half = has_bfloat = _on_every_device
has_gemm = has_fp32_gemm = has_tf32_gemm = _on_every_device


def has_fp64_gemm(device_index: object = None) -> bool:
    """False: float64 runs on the CPU only."""
    return False


use_gemm_na = enable_gemm_na = disable_gemm_na = _no_effect
use_tiled_na = enable_tiled_na = disable_tiled_na = _no_effect
use_tf32_in_gemm_na = enable_tf32 = disable_tf32 = _no_effect
use_autotuner = disable_autotuner = _no_effect

is_autotuner_enabled = is_autotuner_enabled_for_forward = is_autotuner_enabled_for_backward = _no_autotuner
is_autotuner_thorough_for_forward = is_autotuner_thorough_for_backward = _no_autotuner
