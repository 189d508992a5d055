"""The interface of paired_nvfp4_kernels, on Tilesieve's kernels. Defines torch.ops.paired_nvfp4."""

import torch

from tilesieve.compat.paired_nvfp4_kernels import _operators, _tactics, reference  # noqa: F401

__all__ = [
    "DEFAULT_TACTIC",
    "all_tactics",
    "built_archs",
    "fused_swiglu_tactics",
    "group_mm_configs",
    "interleave_gate_up_rows",
    "is_available",
    "loaded_arch",
    "reference",
    "suggest_tactic",
    "valid_clusters",
]
__version__ = "0.14.0"

DEFAULT_TACTIC = _tactics.LOADED.default_tactic


def is_available() -> bool:
    """Whether the current GPU can run the operators. CPU tensors work whatever this says."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)


def loaded_arch() -> int:
    """Whose tactics are accepted: 120 on a GPU of compute capability 12, and 100 everywhere else."""
    return _tactics.LOADED.number


def built_archs() -> list[int]:
    return [_tactics.SM100.number, _tactics.SM120.number]


def group_mm_configs() -> list[str]:
    """The name of each config_id."""
    return list(_tactics.LOADED.configs)


def valid_clusters(config_name: str, max_product: int = 16) -> list[tuple[int, int]]:
    return _tactics.LOADED.clusters(config_name, max_product)


def all_tactics(max_cluster_product: int = 16) -> list[_tactics.Tactic]:
    """Each (config_id, cluster_m, cluster_n) of group_mm. All run the same kernel."""
    return _tactics.LOADED.tactics(_tactics.LOADED.configs, max_cluster_product)


def fused_swiglu_tactics(max_cluster_product: int = 16) -> list[_tactics.Tactic]:
    """The same for group_mm_swiglu_quant."""
    return _tactics.LOADED.tactics(_tactics.LOADED.fused_configs, max_cluster_product)


def suggest_tactic(max_n: int) -> _tactics.Tactic:
    return _tactics.LOADED.suggest(max_n)


def interleave_gate_up_rows(n: int, device: torch.device | str | None = None) -> torch.Tensor:
    """The order in which group_mm_swiglu_quant wants n gate rows and n up rows: 32 of each in turn."""
    if n < 0 or n % 64 != 0:
        raise ValueError(f"n is {n}, but must be a multiple of 64")
    return torch.arange(2 * n, device=device).view(2, n // 32, 32).transpose(0, 1).flatten()
