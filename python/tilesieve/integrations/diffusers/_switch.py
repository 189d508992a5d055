"""Turns neighborhood attention on and off in a model."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from diffusers import FluxTransformer2DModel, HunyuanVideoTransformer3DModel, WanTransformer3DModel
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from diffusers.models.transformers.transformer_hunyuan_video import HunyuanVideoAttnProcessor2_0
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from torch import nn

from tilesieve.integrations.diffusers import _grids
from tilesieve.integrations.diffusers._processor import NeighborhoodAttnProcessor


class _Family(NamedTuple):
    model: type
    processor: type  # the stock one, whose work ours does
    block_lists: tuple[str, ...]
    attention: str  # a block's attribute
    rope: str
    grid_hook: Callable[..., _grids.Rotary]


_TWO_STREAMS = ("transformer_blocks", "single_transformer_blocks")
_FAMILIES = (
    _Family(
        HunyuanVideoTransformer3DModel,
        HunyuanVideoAttnProcessor2_0,
        _TWO_STREAMS,
        "attn",
        "rope",
        _grids.hunyuan_video,
    ),
    _Family(FluxTransformer2DModel, FluxAttnProcessor, _TWO_STREAMS, "attn", "pos_embed", _grids.flux),
    _Family(WanTransformer3DModel, WanAttnProcessor, ("blocks",), "attn1", "rope", _grids.wan),
)
_UNDO = "_tilesieve_undo"  # on the model: the hook's handle, and the stock processors


def _family_of(model: nn.Module) -> _Family:
    for family in _FAMILIES:
        if isinstance(model, family.model):
            return family
    raise NotImplementedError(
        f"model is a {type(model).__name__}, but neighborhood attention fits only "
        f"{', '.join(family.model.__name__ for family in _FAMILIES)}; of a pipeline, pass its transformer"
    )


def _layers(model: nn.Module, family: _Family) -> list[Any]:
    return [getattr(block, family.attention) for name in family.block_lists for block in getattr(model, name)]


def enable_neighborhood_attention(
    model: nn.Module,
    window: int | Sequence[int | None] | None,
    *,
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    causal: bool | Sequence[bool] = False,
) -> None:
    """Give every self-attention layer over visual tokens a `NeighborhoodAttnProcessor` with these arguments.

    The token grid is learnt from each call of the model. Calling this again changes the window.

    Raises:
        NotImplementedError: for another model than HunyuanVideo's, Flux's or Wan's transformer, or one with
            custom processors or context parallelism. The model is then left as it was.
    """
    family = _family_of(model)
    layers = _layers(model, family)
    for layer in layers:
        if type(layer.processor) not in (family.processor, NeighborhoodAttnProcessor):
            raise NotImplementedError(
                f"a layer has a {type(layer.processor).__name__}, whose work would be lost; "
                f"neighborhood attention replaces only {family.processor.__name__}"
            )
        if getattr(layer.processor, "_parallel_config", None) is not None:
            raise NotImplementedError("neighborhood attention does not support context parallelism")

    if not hasattr(model, _UNDO):
        hook = getattr(model, family.rope).register_forward_hook(family.grid_hook)
        setattr(model, _UNDO, (hook, [layer.processor for layer in layers]))
    for layer in layers:
        layer.set_processor(NeighborhoodAttnProcessor(window, stride, dilation, causal))


def disable_neighborhood_attention(model: nn.Module) -> None:
    """Put the model's own processors back. Harmless if they are in place."""
    layers = _layers(model, _family_of(model))
    if hasattr(model, _UNDO):
        hook, processors = getattr(model, _UNDO)
        hook.remove()
        for layer, processor in zip(layers, processors, strict=True):
            layer.set_processor(processor)
        delattr(model, _UNDO)
