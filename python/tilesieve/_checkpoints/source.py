"""Finds the routed experts of a model that is not compressed, whichever way it stores them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tilesieve._checkpoints.config import activation, expert_count, setting
from tilesieve._checkpoints.files import CONFIG, Shards, read_config
from tilesieve._checkpoints.format import BLOCK, PROJECTIONS

# Shared experts and routers go by other names.
_EXPERT_TENSOR = re.compile(r"(?P<module>.*\.experts)\.(?P<rest>(\d+\.|gate_up_proj|down_proj).*)")
_MIXTRAL_PROJECTIONS = ("w1", "w3", "w2")
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Matrix(NamedTuple):
    """One projection of one expert: a whole tensor, or a part of a fused one."""

    tensor: str
    expert: int | None = None  # along a fused tensor's first axis
    rows: slice | None = None
    transposed: bool = False

    def __str__(self) -> str:
        return self.tensor if self.expert is None else f"{self.tensor}[{self.expert}]"

    def view(self, tensors: Mapping[str, Tensor]) -> Tensor:
        whole = tensors[self.tensor]
        matrix = whole if self.expert is None else whole[self.expert]
        matrix = matrix.T if self.transposed else matrix
        return matrix if self.rows is None else matrix[self.rows]


@dataclass
class Layer:
    module: str
    experts: list[tuple[Matrix, ...]]  # gate, up and down

    def matrices(self) -> Iterator[Matrix]:
        return (matrix for expert in self.experts for matrix in expert)


class SourceModel:
    """Checks all that the files' headers can show, so that a long run does not fail late."""

    def __init__(self, folder: Path) -> None:
        self.config = read_config(folder)
        self._check_config(folder / CONFIG)
        self.tensors = Shards(folder)
        self.tensors.open_all()
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors.values())

        self.other_tensors: list[str] = []
        modules: dict[str, set[str]] = defaultdict(set)
        for name in sorted(self.tensors, key=_natural_order):
            if match := _EXPERT_TENSOR.fullmatch(name):
                self._check_unquantized(name)
                modules[match["module"]].add(name)
            else:
                self.other_tensors.append(name)
        if not modules:
            raise ValueError(
                f"{folder} has no routed experts: no tensor is named like *.experts.0.gate_proj.weight, "
                "*.experts.0.w1.weight or *.experts.gate_up_proj"
            )
        self.layers = [self._layer(module, names) for module, names in modules.items()]

    def _check_config(self, path: Path) -> None:
        if setting(self.config, "quantization_config", "compression_config"):
            raise ValueError(f"{path} says that the model is already quantised; start from the original one")
        activation(self.config, path)

    def _check_unquantized(self, name: str) -> None:
        if (dtype := self.tensors[name].dtype) not in _FLOATS:
            raise ValueError(
                f"{name} is {dtype}, so the model is already quantised; start from the original one"
            )

    def _layer(self, module: str, names: set[str]) -> Layer:
        is_fused = any(name.startswith(f"{module}.gate_up_proj") for name in names)
        layer = Layer(module, self._fused(module, names) if is_fused else self._separate(module, names))
        if extra := names - {matrix.tensor for matrix in layer.matrices()}:
            raise ValueError(
                f"the format has no place for {min(extra)}: an expert is a gate, an up and a down matrix, "
                "with no bias, and not already quantised"
            )
        self._check_shapes(layer)
        return layer

    def _separate(self, module: str, names: set[str]) -> list[tuple[Matrix, ...]]:
        projections = _MIXTRAL_PROJECTIONS if any(".w1." in name for name in names) else PROJECTIONS
        ids = (name.removeprefix(f"{module}.").split(".")[0] for name in names)
        count = max([1, expert_count(self.config) or 0, *(int(id_) + 1 for id_ in ids if id_.isdigit())])
        return [
            tuple(
                Matrix(_weight_name(f"{module}.{expert}.{projection}", names)) for projection in projections
            )
            for expert in range(count)
        ]

    def _fused(self, module: str, names: set[str]) -> list[tuple[Matrix, ...]]:
        """Gate comes before up. The two tensors' shapes fit at most one of the two orientations in use."""
        gate_up, down = (_weight_name(f"{module}.{part}", names) for part in ("gate_up_proj", "down_proj"))
        shapes = [list(self.tensors[name].shape) for name in (gate_up, down)]
        if len(shapes[1]) == 3:
            count, rows, columns = shapes[1]
            transposed = shapes[0] == [count, columns, 2 * rows]
            if count and (transposed or shapes[0] == [count, 2 * columns, rows]):
                inner = rows if transposed else columns
                parts = ((gate_up, slice(inner)), (gate_up, slice(inner, None)), (down, None))
                return [
                    tuple(Matrix(name, e, part, transposed) for name, part in parts) for e in range(count)
                ]
        raise ValueError(
            f"{gate_up} and {down} have shapes {shapes[0]} and {shapes[1]}, but must have "
            "[experts, 2 * inner, hidden] and [experts, hidden, inner], or both be transposed"
        )

    def _check_shapes(self, layer: Layer) -> None:
        first = layer.experts[0][0]
        shape = list(first.view(self.tensors).shape)
        if len(shape) != 2 or any(width == 0 or width % BLOCK for width in shape):
            raise ValueError(f"{first} has shape {shape}, but both widths must be multiples of {BLOCK}")
        for expert in layer.experts:
            for matrix, wanted in zip(expert, (shape, shape, shape[::-1]), strict=True):
                if (found := list(matrix.view(self.tensors).shape)) != wanted:
                    raise ValueError(f"{matrix} has shape {found}, but {first} calls for {wanted}")


def _weight_name(stem: str, names: set[str]) -> str:
    name = stem if stem in names else f"{stem}.weight"
    if name not in names:
        raise ValueError(f"the tensor {name} is missing: an expert needs a gate, an up and a down matrix")
    return name


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(8), name)
