"""Lets `from_pretrained` load checkpoints with sparse NVFP4 experts, and `save_pretrained` write them.

transformers loads the rest of the model, with a stand-in where each layer's experts go. They are read last.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import CompressedTensorsConfig, PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.logging import tqdm

from tilesieve._checkpoints import config
from tilesieve._checkpoints.reader import Checkpoint, layer_number
from tilesieve.nn import SparseExperts

_METHOD = "tilesieve"
# The experts' tensors, under whatever names transformers' conversions give them.
_EXPERT_KEYS = r"\.experts\.(\d+\.|gate_up_proj|down_proj).*_(packed|mask|scale)$"
_OtherConfig: Any = AUTO_QUANTIZATION_CONFIG_MAPPING["compressed-tensors"]


class SparseExpertsConfig(CompressedTensorsConfig):
    """As `quantization_config`, chooses W4A4 (True) or W4A16 (False), whatever the checkpoint says."""

    def __init__(self, *, quantize_activations: bool) -> None:
        # The base's own would import compressed_tensors. Only its subclasses can overrule a checkpoint.
        self.quant_method: Any = _METHOD
        self.quantize_activations = quantize_activations

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        """Every compressed-tensors checkpoint comes here, and those that are not ours go on as before."""
        if not config.describes_sparse_experts(config_dict):
            return _OtherConfig.from_dict(config_dict, *arguments, **options)
        return cls(quantize_activations=config.quantizes_activations(config_dict))

    def to_dict(self) -> dict[str, Any]:
        return config.quantization_config(self.quantize_activations)

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()

    def get_loading_attributes(self) -> dict[str, Any]:
        return {"quantize_activations": self.quantize_activations}


class TransformersSparseExperts(SparseExperts):
    """Computes in bfloat16, within a model of any floating type."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        weights = top_k_weights if top_k_weights.dtype == torch.bfloat16 else top_k_weights.float()
        return super().forward(hidden_states.bfloat16(), top_k_index, weights).to(hidden_states.dtype)


class _StandIn(torch.nn.Module):
    """Takes up the experts' room, so that a device map counts them and shows where they belong."""

    room: Tensor

    def __init__(self, layer: int | str, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.layer, self.shape = layer, shape
        nbytes = sum(buffer.nbytes for buffer in SparseExperts(*shape, device="meta").buffers())
        self.register_buffer("room", torch.empty(nbytes, dtype=torch.uint8, device="meta"), persistent=False)

    def load(self, checkpoint: Checkpoint, quantize_activations: bool) -> SparseExperts:
        device = self.room.device
        del self.room
        module = TransformersSparseExperts(
            *self.shape, quantize_activations=quantize_activations, device=device
        )
        for expert in module.experts:
            if (shape := checkpoint.layer_shape(self.layer, expert)) != self.shape:
                raise ValueError(
                    f"expert {expert} of layer {self.layer} in {checkpoint.folder} has (experts, hidden, "
                    f"inner) = {shape}, but the model has {self.shape}"
                )
            module._store(expert, checkpoint.read_expert(self.layer, expert))
        return module.eval()


class _Quantizer(HfQuantizer):
    quantization_config: SparseExpertsConfig
    is_trainable = False
    is_compileable = True

    def __init__(self, quantization_config: SparseExpertsConfig, **options: Any) -> None:
        # What transformers itself loads is not quantised. Otherwise it would not cast renamed tensors.
        super().__init__(quantization_config, **options | {"pre_quantized": False})

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, checkpoint_files: Sequence[str] | None = None, **_: Any
    ) -> None:
        if not checkpoint_files or getattr(model.config, "distributed_config", None) is not None:
            raise NotImplementedError(
                "sparse experts load from a folder, with neither state_dict nor distributed_config"
            )
        self._checkpoint = Checkpoint(Path(checkpoint_files[0]).parent)
        self._checkpoint.tensors.open_all()  # transformers would not say which one is damaged
        dense = {name: module for name, module in model.named_modules() if name.endswith(".experts")}
        if not dense:
            raise NotImplementedError(f"{type(model).__name__} has no module named experts")
        for name, module in dense.items():
            shape = _plain_swiglu_shape(name, module)
            number = layer_number(name)
            layer = name if name in self._checkpoint.expert_counts or number is None else number
            model.set_submodule(name, _StandIn(layer, shape))
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            _EXPERT_KEYS,
        }

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: Any) -> None:
        stand_ins = [(name, module) for name, module in model.named_modules() if isinstance(module, _StandIn)]
        for name, stand_in in tqdm(stand_ins, desc="Loading sparse experts"):
            model.set_submodule(
                name, stand_in.load(self._checkpoint, self.quantization_config.quantize_activations)
            )
        del self._checkpoint


def _plain_swiglu_shape(name: str, module: Any) -> tuple[int, int, int]:
    """Trying the module's own gating finds other activations, clamps and interleaved rows alike."""
    gate, up = probe = torch.linspace(-200, 200, 800, dtype=torch.float32, device="cpu").view(-1, 2).T
    if not (
        dict(module.named_parameters()).keys() == {"gate_up_proj", "down_proj"}
        and hasattr(module, "_apply_gate")
        and torch.allclose(module._apply_gate(probe.reshape(1, -1)), torch.nn.functional.silu(gate) * up)
    ):
        raise NotImplementedError(
            f"{name} is a {type(module).__name__}, but sparse experts replace only transformers' fused "
            "experts that compute down(silu(gate(x)) * up(x)), with no bias or clamp"
        )
    count, hidden, inner = module.down_proj.shape
    return count, hidden, inner


register_quantizer(_METHOD)(_Quantizer)
# transformers picks by "quant_method" alone, and these checkpoints share theirs with other formats.
AUTO_QUANTIZATION_CONFIG_MAPPING["compressed-tensors"] = SparseExpertsConfig
