"""What a transformers config.json says about the shapes that our operators will see."""

import math
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tilesieve._checkpoints import config as experts_config
from tilesieve._checkpoints.files import read_config, read_json
from tilesieve._checkpoints.format import BLOCK
from tilesieve._problems.heads import DTYPES, Heads

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_LARGEST = 2**24


class Experts(NamedTuple):
    total: int
    top_k: int
    hidden: int
    inner: int


class Model(NamedTuple):
    heads: list[Heads]  # one for each kind of layer
    softcap: float | None
    norm_widths: list[int]
    experts: Experts | None

    def __str__(self) -> str:
        features = [str(heads).removeprefix("batch 1, ") for heads in self.heads]
        features += [f"softcap {self.softcap}"] * bool(self.softcap)
        features += [f"norms of {', '.join(map(str, self.norm_widths))}"]
        if self.experts:
            features += ["{} experts, top {}, {} by {}".format(*self.experts)]
        return "; ".join(features)


class _Settings:
    """Looks in one place after another."""

    def __init__(self, source: Path, *places: object) -> None:
        self.source = source
        self._places = [place for place in places if isinstance(place, Mapping)]

    def of_layers(self) -> list["_Settings"]:
        """These, and those of the layers that differ."""
        _, layers = self.find("per_layer_config")
        overrides = list(layers.values()) if isinstance(layers, Mapping) else []
        if wide := self.size("global_head_dim"):
            overrides.append(
                {"head_dim": wide, "num_key_value_heads": self.find("num_global_key_value_heads")[1]}
            )
        return [self, *(_Settings(self.source, each, *self._places) for each in overrides)]

    def find(self, *names: str) -> tuple[str, Any]:
        """The first that is set, and its value."""
        found = (
            (name, place[name]) for place in self._places for name in names if place.get(name) is not None
        )
        return next(found, (names[0], None))

    def size(self, *names: str) -> int:
        """0 if none is set."""
        name, value = self.find(*names)
        if value is None:
            return 0
        if type(value) not in (int, float) or not 0 <= value <= _LARGEST or value != int(value):
            raise ValueError(
                f"{self.source}: {name} is {value!r}, but must be a whole number up to {_LARGEST}"
            )
        return int(value)

    def required(self, *names: str) -> int:
        if size := self.size(*names):
            return size
        raise ValueError(f"{self.source} does not set {names[0]}")


def _dtype(settings: _Settings) -> torch.dtype:
    name, value = settings.find("dtype", "torch_dtype")
    if value is None:
        raise ValueError(f"{settings.source} does not set dtype; give --dtype")
    if (dtype := _DTYPES.get(str(value).removeprefix("torch."))) is None:
        raise ValueError(
            f"{settings.source}: {name} is {value!r}, not one of {', '.join(_DTYPES)}; give --dtype"
        )
    return dtype


def _heads(settings: _Settings, hidden: int, dtype: torch.dtype) -> Heads:
    count = settings.required("num_attention_heads", "n_head", "n_heads")
    kv_heads = settings.size("num_key_value_heads", "num_kv_heads") or count
    size = settings.size("head_dim") or hidden // count
    if latent := settings.size(
        "qk_nope_head_dim"
    ):  # latent attention, which transformers expands for each head
        size, kv_heads = latent + settings.size("qk_rope_head_dim"), count
    if count % kv_heads or not size:
        raise ValueError(
            f"{settings.source} has {count} heads of {size}, which cannot share {kv_heads} KV heads"
        )
    return Heads(1, count, kv_heads, size, settings.size("v_head_dim") or size, dtype)


def _softcap(settings: _Settings) -> float | None:
    name, value = settings.find("attn_logit_softcapping")
    if value is not None and (type(value) not in (int, float) or not 0 <= value < math.inf):
        raise ValueError(f"{settings.source}: {name} is {value!r}, but must be a positive number or null")
    return float(value) if value else None


def _experts(settings: _Settings, hidden: int) -> Experts | None:
    """None too if their sizes rule the sparse format out."""
    count = settings.size(*experts_config._EXPERT_COUNTS)
    if not count:
        return None
    top_k = settings.required("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk")
    if top_k > count:
        raise ValueError(f"{settings.source} sends each token to {top_k} experts, but has only {count}")
    inner = settings.required("moe_intermediate_size", "intermediate_size")
    return None if hidden % BLOCK or inner % BLOCK else Experts(count, top_k, hidden, inner)


def _with_defaults(config: dict[str, Any], source: Path) -> dict[str, Any]:
    """A saved file may leave out whatever its class has by default, as Gemma 3's does with head_dim."""
    if not isinstance(config.get("model_type"), str):
        return config
    if not find_spec("transformers"):
        print(f"transformers is not installed, so what {source} leaves out is guessed", file=sys.stderr)
        return config
    from transformers import CONFIG_MAPPING, AutoConfig

    if config["model_type"] not in CONFIG_MAPPING:  # it has code of its own, which we do not run
        return config
    try:
        complete: dict[str, Any] = AutoConfig.for_model(**config).to_dict()
    except Exception as error:  # its checks raise classes of their own
        raise ValueError(f"transformers cannot read {source}: {error}") from None
    return complete


def read_model(path: Path, dtype_name: str | None = None) -> Model:
    """`path` is a config.json or its folder."""
    config = _with_defaults(read_config(path) if path.is_dir() else read_json(path), path)
    settings = _Settings(path, config.get("text_config"), config)  # a multimodal model's language part first
    hidden = settings.required("hidden_size", "n_embd", "d_model")
    dtype = DTYPES[dtype_name] if dtype_name else _dtype(settings)
    heads = list(dict.fromkeys(_heads(layer, hidden, dtype) for layer in settings.of_layers()))
    # No setting says whether q and k are normalised, for each head or as a whole, so both count.
    widths = {hidden, settings.size("q_lora_rank"), settings.size("kv_lora_rank")}
    widths |= {each.head_size * count for each in heads for count in (1, each.kv_heads, each.heads)}
    return Model(heads, _softcap(settings), sorted(widths - {0}), _experts(settings, hidden))
