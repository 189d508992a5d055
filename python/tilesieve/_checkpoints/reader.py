"""Reads the experts of a compressed checkpoint."""

import re
from os import PathLike
from pathlib import Path

from tilesieve._checkpoints import config
from tilesieve._checkpoints.files import CONFIG, Shards, read_config
from tilesieve._checkpoints.format import (
    BLOCK,
    INPUT_SCALE,
    PROJECTIONS,
    Projection,
    projection_from,
    shape_of,
)

EXPERT_TENSOR = re.compile(rf"(?P<module>.*\.experts)\.(?P<expert>\d+)\.({'|'.join(PROJECTIONS)})\.\w+")


class Checkpoint:
    """A layer is given by its number, or by its module's name, such as "model.layers.3.mlp.experts"."""

    def __init__(self, folder: str | PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self.config, self.config_path = read_config(self.folder), self.folder / CONFIG
        quantization = config.setting(self.config, "quantization_config")
        config.check_quantization(quantization, self.config_path)
        self.quantizes_activations = config.quantizes_activations(quantization)
        self.tensors = Shards(self.folder)
        self.expert_counts: dict[str, int] = {}  # by module
        for match in filter(None, map(EXPERT_TENSOR.fullmatch, self.tensors)):
            module, count = match["module"], int(match["expert"]) + 1
            self.expert_counts[module] = max(count, self.expert_counts.get(module, 0))

    def expert_count(self, layer: int | str) -> int:
        return max(self.expert_counts[self._module(layer)], config.expert_count(self.config) or 0)

    def layer_shape(self, layer: int | str, expert: int = 0) -> tuple[int, int, int]:
        """The number of experts, and the hidden and inner widths. Opens only the shard of `expert`."""
        inner, hidden = shape_of(self.tensors, f"{self._module(layer)}.{expert}.gate_proj.")
        return self.expert_count(layer), hidden, inner

    def read_expert(
        self, layer: int | str, expert: int, inner: range | None = None
    ) -> tuple[Projection, Projection, Projection]:
        """The gate, up and down projections, cut to the `inner` channels."""
        module = self._module(layer)
        gate, up, down = (f"{module}.{expert}.{projection}." for projection in PROJECTIONS)
        width, hidden = shape_of(self.tensors, gate)
        for prefix, wanted in ((up, (width, hidden)), (down, (hidden, width))):
            if (found := shape_of(self.tensors, prefix)) != wanted:
                raise ValueError(
                    f"{prefix}* hold a {list(found)} matrix, but {gate}* call for {list(wanted)}"
                )
        for prefix in (gate, up, down) if self.quantizes_activations else ():
            if prefix + INPUT_SCALE not in self.tensors:
                raise ValueError(f"the tensor {prefix}{INPUT_SCALE} is missing, though {CONFIG} calls for it")
        channels = _channels(range(width) if inner is None else inner, width)
        return (
            projection_from(self.tensors, gate, rows=channels),
            projection_from(self.tensors, up, rows=channels),
            projection_from(self.tensors, down, columns=channels),
        )

    def _module(self, layer: int | str) -> str:
        if isinstance(layer, str) and layer in self.expert_counts:
            return layer
        found = [module for module in self.expert_counts if layer_number(module) == layer]
        if len(found) > 1:
            raise ValueError(f"layer {layer} is ambiguous in {self.folder}; name one of {found} instead")
        if not found:
            numbers = sorted({n for n in map(layer_number, self.expert_counts) if n is not None})
            raise ValueError(f"layer {layer!r} of {self.folder} has no routed experts; these do: {numbers}")
        return found[0]


def layer_number(module: str) -> int | None:
    """A head for multi-token prediction counts its own layers from 0, and goes by name alone."""
    match = re.search(r"\blayers\.(\d+)\.", module)
    return int(match[1]) if match and "mtp" not in module.split(".") else None


def _channels(inner: range, width: int) -> slice:
    if (
        inner.step != 1
        or not 0 <= inner.start < inner.stop <= width
        or inner.start % BLOCK
        or inner.stop % BLOCK
    ):
        raise ValueError(f"inner is {inner}, but must run between multiples of {BLOCK} within {range(width)}")
    return slice(inner.start, inner.stop)
