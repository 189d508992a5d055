"""What config.json says about the experts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilesieve._checkpoints.format import BLOCK

_STORAGE_KEY = "paired48_sparse"
_STORAGE = {"layout": "pair-bitmask", "version": 1}
_METHOD = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}
_NUMBERS = {
    "num_bits": 4,
    "type": "float",
    "strategy": "tensor_group",
    "group_size": BLOCK,
    "symmetric": True,
}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_ACTIVATIONS = ("silu", "swish", "situ")
_CLAMPS = ("swiglu_limit", "swiglu_limits")  # one for the model, or one for each layer


def setting(config: Mapping[str, Any], *names: str) -> Any:
    """The first of these that is set, here or in a multimodal model's text_config; otherwise None."""
    places = [place for place in (config, config.get("text_config")) if isinstance(place, Mapping)]
    return next((place[name] for place in places for name in names if place.get(name) is not None), None)


def expert_count(config: Mapping[str, Any]) -> int | None:
    count = setting(config, *_EXPERT_COUNTS)
    return count if isinstance(count, int) else None


def activation(config: Mapping[str, Any], source: Path) -> str:
    """Either "silu" or "situ". Refuses a model whose experts compute anything else."""
    name = setting(config, "hidden_act", "hidden_activation")
    if name is not None and name not in _ACTIVATIONS:
        raise ValueError(f"{source} names the activation {name!r}, but experts can use {_ACTIVATIONS}")
    for key in _CLAMPS:
        limits = setting(config, key)
        if any(limits if isinstance(limits, list) else [limits]):
            raise ValueError(f"{source} sets {key}, but sparse experts do not clamp their activations")
    return "situ" if name == "situ" else "silu"


def situ_bound(config: Mapping[str, Any], name: str, source: Path) -> float | None:
    """`name` is "beta" or "linear_beta"."""
    key = f"activation_situ_{name}"
    bound = setting(config, key)
    if bound is None or (isinstance(bound, int | float) and bound > 0):
        return bound
    raise ValueError(f"{source}: {key} is {bound!r}, but must be a positive number or null")


def quantization_config(quantize_activations: bool) -> dict[str, Any]:
    group = {
        "targets": ["Linear"],
        "weights": {**_NUMBERS, "dynamic": False},
        "input_activations": {**_NUMBERS, "dynamic": "local"} if quantize_activations else None,
    }
    return {
        **_METHOD,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": [r"re:(?!.*\.experts\.\d+\.).*"],  # all but the routed experts
        _STORAGE_KEY: dict(_STORAGE),
    }


def describes_sparse_experts(quantization: Mapping[str, Any]) -> bool:
    """Dense storage has no mark of its own, but no other NVFP4 has a scale per 32 weights."""
    if _STORAGE_KEY in quantization:
        return True
    sizes = {(group.get("weights") or {}).get("group_size") for group in _groups(quantization).values()}
    return _METHOD.items() <= quantization.items() and sizes == {BLOCK}


def check_quantization(quantization: Any, source: Path) -> None:
    where = f"{source}: quantization_config"
    if quantization is None:
        raise ValueError(f"{where} is missing, so the experts are not compressed; see `tilesieve compress`")
    _expect(quantization, _METHOD, where)
    if quantization.get(_STORAGE_KEY) is not None:
        _expect(quantization[_STORAGE_KEY], _STORAGE, f"{where}.{_STORAGE_KEY}")
    if not _groups(quantization):
        raise ValueError(f"{where}.config_groups must describe the experts' weights")
    for name, group in _groups(quantization).items():
        _expect(group.get("weights"), _NUMBERS, f"{where}.config_groups.{name}.weights")
        if group.get("input_activations") is not None:
            _expect(group["input_activations"], _NUMBERS, f"{where}.config_groups.{name}.input_activations")


def quantizes_activations(quantization: Mapping[str, Any]) -> bool:
    return any(group.get("input_activations") is not None for group in _groups(quantization).values())


def _groups(quantization: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    groups = quantization.get("config_groups")
    named = groups.items() if isinstance(groups, dict) else ()
    return {name: group for name, group in named if isinstance(group, dict)}


def _expect(found: Any, wanted: Mapping[str, Any], where: str) -> None:
    if not isinstance(found, Mapping):
        raise ValueError(f"{where} is {found!r}, but must be an object with {', '.join(wanted)}")
    for key, value in wanted.items():
        if found.get(key) != value:
            raise ValueError(f"{where}.{key} is {found.get(key)!r}, but only {value!r} is supported")
