"""Makes Hugging Face's DiNAT run.

transformers 5 gives NATTEN [batch, width, height, heads, size] where it means [batch, heads, height, width,
size], or fails just before that. Shapes cannot tell the two apart, so the layer's forward is replaced.
"""

import inspect
from types import ModuleType
from typing import Any

from torch import Tensor

from tilesieve.compat.natten._fused import na2d
from tilesieve.compat.natten._unfused import na2d_av, na2d_qk


def _forward(self: Any, hidden_states: Tensor, output_attentions: bool | None = False) -> tuple[Tensor, ...]:
    q, k, v = (
        projection(hidden_states).unflatten(-1, (-1, self.attention_head_size))
        for projection in (self.query, self.key, self.value)
    )
    window = {"kernel_size": self.kernel_size, "dilation": self.dilation}
    if not (output_attentions or (self.dropout.training and self.dropout.p > 0)):
        return (na2d(q, k, v, **window, rpb=self.rpb).flatten(-2),)

    q, k, v = (x.movedim(3, 1) for x in (q * self.attention_head_size**-0.5, k, v))
    weights = self.dropout(na2d_qk(q, k, **window, rpb=self.rpb).softmax(-1))
    out = na2d_av(weights, v, **window).movedim(1, 3).flatten(-2)
    return (out, weights) if output_attentions else (out,)


def repair(modeling_dinat: ModuleType) -> None:
    """A release whose layer has other arguments is left to call NATTEN in its own way."""
    layer = getattr(modeling_dinat, "NeighborhoodAttention", None)
    if layer and list(inspect.signature(layer.forward).parameters) == list(
        inspect.signature(_forward).parameters
    ):
        layer.forward = _forward
    # If it was imported before `install()`, it remembers that there was no NATTEN.
    probe = getattr(modeling_dinat, "is_natten_available", None)
    if probe is not None and hasattr(probe, "cache_clear"):
        probe.cache_clear()
