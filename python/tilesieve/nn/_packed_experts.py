"""Experts' weights in the kernels' layout, which go in and come out one expert at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tilesieve._checkpoints.format import BLOCK, Projection
from tilesieve._native import library
from tilesieve.torch._library import library_for, prefers_native_order

if TYPE_CHECKING:
    from typing_extensions import Self

_GATE_UP = ("_gate_up_codes", "_gate_up_positions", "_gate_up_scales")
_DOWN = ("_down_codes", "_down_positions", "_down_scales")
_ALPHAS = ("_gate_alphas", "_up_alphas", "_down_alphas")
_ACTIVATION_SCALES = ("_input_scales", "_inner_scales")
BUFFERS = (*_GATE_UP, *_DOWN, *_ALPHAS, *_ACTIVATION_SCALES, "_global_scales")

# For values, mask and scales: the columns in a byte, and the byte of a zero matrix. Its scales are 1, since
# packing clears the codes under a zero scale, and codes may be loaded before their scales.
_COLUMNS_PER_BYTE = (4, 16, BLOCK)
_ZERO_MATRIX = (0x00, 0x33, 0x38)

# By this the library tells whether weights are in the order of Blackwell's FP4 instructions.
_CODE_TYPES = {False: torch.uint8, True: torch.int8}
_EXPERTS_REORDERED_AT_ONCE = 8


class PackedExperts(torch.nn.Module):
    """Holds the `inner` channels of `experts` in buffers that no state dict includes."""

    _global_scales: Tensor  # [experts, (gate, up, down), (weight, input)], as they were loaded

    def __init__(
        self,
        experts: range,
        hidden_size: int,
        inner: range,
        quantize_activations: bool,
        device: torch.device | str | int | None,
    ) -> None:
        super().__init__()
        self.experts = experts
        self.hidden_size = hidden_size
        self.inner = inner
        self.quantize_activations = quantize_activations
        self._allocate(device)

    def _matrices(self) -> dict[tuple[str, str, str], tuple[int, int]]:
        inner = len(self.inner)
        return {_GATE_UP: (2 * inner, self.hidden_size), _DOWN: (self.hidden_size, inner)}

    def _allocate(self, device: torch.device | str | int | None) -> None:
        def add(name: str, shape: Sequence[int], dtype: torch.dtype) -> None:
            self.register_buffer(name, torch.empty(*shape, dtype=dtype, device=device), persistent=False)

        count = len(self.experts)
        for names, matrix_shape in self._matrices().items():
            shapes = library().moe_packed_shapes(max(count, 1), *matrix_shape)  # a rank may have none
            for name, (_, *shape) in zip(names, shapes, strict=True):
                add(name, [count, *shape], torch.uint8)
        for name in _ALPHAS + (_ACTIVATION_SCALES if self.quantize_activations else ()):
            add(name, [count], torch.float32)
        add("_global_scales", [count, 3, 2], torch.float32)
        self._mark_order(self._prefers_native_order())
        self._clear()

    @property
    def _native_order(self) -> bool:
        return self.get_buffer(_GATE_UP[0]).dtype == _CODE_TYPES[True]

    def _prefers_native_order(self) -> bool:
        return self.quantize_activations and prefers_native_order(self._global_scales.device)

    def _mark_order(self, native: bool) -> None:
        for codes, *_ in self._matrices():
            self._buffers[codes] = self.get_buffer(codes).view(_CODE_TYPES[native])

    def _reorder(self, native: bool) -> None:
        """Into new buffers, so that a failure on the way loses nothing."""
        if native == self._native_order:
            return
        buffers: dict[str, Tensor] = {}
        for names in self._matrices():
            codes, *others = (torch.empty_like(self.get_buffer(name)) for name in names)
            packed = codes.view(_CODE_TYPES[native]), *others
            for first in range(0, len(self.experts), _EXPERTS_REORDERED_AT_ONCE):
                batch = slice(first, first + _EXPERTS_REORDERED_AT_ONCE)
                old, new = [self.get_buffer(name)[batch] for name in names], [each[batch] for each in packed]
                planes = self._empty_planes(names, len(old[0]))
                library_for(codes).moe_unpack(*old, *planes)
                library_for(codes).moe_pack(*planes, *new)
            buffers.update(zip(names, packed, strict=True))
        self._buffers.update(buffers)

    def _own_buffers(self) -> list[Tensor]:
        return [buffer for name, buffer in self.named_buffers(recurse=False) if name in BUFFERS]

    def _clear(self) -> None:
        if self._global_scales.is_meta or not self.experts:
            return
        for buffer in self._own_buffers():
            buffer[0] = 1
        for names in self._matrices():
            planes = self._empty_planes(names)
            self._pack(names, 0, [each.fill_(byte) for each, byte in zip(planes, _ZERO_MATRIX, strict=True)])
        for buffer in self._own_buffers():
            buffer[1:] = buffer[0]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows a model to any device, but to no other dtype."""

        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            if moved.dtype != tensor.dtype and any(tensor is buffer for buffer in self._own_buffers()):
                return tensor.to(moved.device)
            return moved

        source = self._global_scales.device
        torch.nn.Module._apply(self, move, recurse)
        target = self._global_scales.device
        if "meta" in (source.type, target.type):
            self._mark_order(self._prefers_native_order())
            self._clear()
        elif target != source:  # else a CUDA graph may have captured the order
            self._reorder(self._prefers_native_order())
        return self

    def _empty_planes(self, names: tuple[str, str, str], count: int = 1) -> list[Tensor]:
        rows, columns = self._matrices()[names]
        return [
            self.get_buffer(names[1]).new_empty(count, rows, columns // width) for width in _COLUMNS_PER_BYTE
        ]

    def _packed(self, names: tuple[str, str, str], index: int) -> list[Tensor]:
        return [self.get_buffer(name)[index : index + 1] for name in names]

    def _pack(self, names: tuple[str, str, str], index: int, planes: Sequence[Tensor]) -> None:
        library_for(planes[0]).moe_pack(*planes, *self._packed(names, index))

    def _unpack(self, names: tuple[str, str, str], index: int) -> list[Tensor]:
        planes = self._empty_planes(names)
        if not planes[0].is_meta:
            library_for(planes[0]).moe_unpack(*self._packed(names, index), *planes)
        return [plane[0] for plane in planes]

    @torch.no_grad()
    def _store(self, expert: int, projections: Sequence[Projection]) -> None:
        """Takes checked gate, up and down projections from any device. The buffers keep their addresses."""
        index, device = self.experts.index(expert), self._global_scales.device
        gate, up, down = ([plane.view(torch.uint8).to(device) for plane in each[:3]] for each in projections)
        self._pack(_GATE_UP, index, [_interleaved(*pair)[None] for pair in zip(gate, up, strict=True)])
        self._pack(_DOWN, index, [plane.contiguous()[None] for plane in down])

        pairs = [
            (each.global_scale.item(), 1.0 if each.input_scale is None else each.input_scale.item())
            for each in projections
        ]
        scales = torch.tensor(pairs, dtype=torch.float32, device="cpu")
        self._global_scales[index] = scales
        weight_scales, input_scales = scales.clone().unbind(1)
        alphas = weight_scales.reciprocal()
        if self.quantize_activations:
            # Gate and up read one quantised copy of a token. The smaller scale clips neither's range.
            input_scales[:2] = input_scales[:2].min()
            alphas *= input_scales.reciprocal()
            for name, scale in zip(_ACTIVATION_SCALES, input_scales[1:], strict=True):
                self.get_buffer(name)[index] = scale
        for name, alpha in zip(_ALPHAS, alphas, strict=True):
            self.get_buffer(name)[index] = alpha

    def _fetch(self, expert: int) -> list[Projection]:
        """The gate, up and down projections, in tensors that share no memory."""
        index = self.experts.index(expert)
        gate, up = zip(*map(_separated, self._unpack(_GATE_UP, index)), strict=True)
        matrices = gate, up, self._unpack(_DOWN, index)
        return [
            Projection(
                values,
                mask,
                scales.view(torch.float8_e4m3fn),
                global_scales[:1].clone(),
                global_scales[1].clone() if self.quantize_activations else None,
            )
            for (values, mask, scales), global_scales in zip(
                matrices, self._global_scales[index], strict=True
            )
        ]


def _interleaved(gate: Tensor, up: Tensor) -> Tensor:
    """A block of gate rows, then their up rows, and so on."""
    return torch.stack([gate.unflatten(0, (-1, BLOCK)), up.unflatten(0, (-1, BLOCK))], 1).flatten(0, 2)


def _separated(gate_up: Tensor) -> list[Tensor]:
    return [half.clone().flatten(0, 1) for half in gate_up.unflatten(0, (-1, 2, BLOCK)).unbind(1)]
