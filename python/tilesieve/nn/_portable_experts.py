"""State dicts and pickles of packed experts. Both hold the checkpoints' format, never the kernels' layout."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilesieve._checkpoints.format import (
    DENSE,
    GLOBAL_SCALE,
    INPUT_SCALE,
    MASK,
    PROJECTIONS,
    SCALES,
    VALUES,
    Projection,
    projection_from,
    shape_of,
    tensors_of,
)
from tilesieve.nn._packed_experts import BUFFERS, PackedExperts

if TYPE_CHECKING:
    from typing_extensions import Self

_SUFFIXES = (VALUES, MASK, DENSE, SCALES, GLOBAL_SCALE, INPUT_SCALE)
_KEY = re.compile(rf"(0|[1-9][0-9]*)\.(?:{'|'.join(PROJECTIONS)})\.(?:{'|'.join(_SUFFIXES)})")


class PortableExperts(PackedExperts):
    num_experts: int  # these two are the whole layer's
    inner_size: int

    # PyTorch tells a module within a model nothing of `strict`, so this is known only of a direct call.
    _loading_strictly = False

    def _tensors(self, expert: int, prefix: str) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, projection in zip(PROJECTIONS, self._fetch(expert), strict=True):
            tensors |= tensors_of(projection, f"{prefix}{expert}.{name}.")
        return tensors

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        for expert in self.experts:
            destination.update(self._tensors(expert, prefix))

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As for any module, except that a load which raises has changed nothing."""
        self._loading_strictly = strict
        try:
            return super().load_state_dict(state_dict, strict, assign)
        finally:
            del self._loading_strictly

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # PyTorch runs the hooks, and finds every key unexpected.
        keys: list[str] = []
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, True, missing_keys, keys, error_msgs
        )
        given: dict[int, dict[str, Tensor]] = {expert: {} for expert in self.experts}
        for key in keys:
            match = _KEY.fullmatch(key, len(prefix))
            if not match or int(match[1]) >= self.num_experts:
                unexpected_keys.append(key)
            elif int(match[1]) in given:  # the others belong to other ranks
                given[int(match[1])][key] = state_dict[key]
        absent = {expert: self._absent_keys(given[expert], f"{prefix}{expert}.") for expert in given}
        missing_keys += [key for expert in absent for key in absent[expert]]
        if self._loading_strictly and (missing_keys or unexpected_keys):
            return

        try:
            self._load(given, absent, prefix, local_metadata.get("assign_to_params_buffers", False))
        except ValueError as error:
            error_msgs.append(str(error))

    def _absent_keys(self, tensors: Mapping[str, Tensor], prefix: str) -> list[str]:
        scales = (SCALES, GLOBAL_SCALE, INPUT_SCALE) if self.quantize_activations else (SCALES, GLOBAL_SCALE)
        wanted = [
            f"{prefix}{name}.{suffix}"
            for name in PROJECTIONS
            for suffix in (scales if f"{prefix}{name}.{DENSE}" in tensors else (VALUES, MASK, *scales))
        ]
        return [key for key in wanted if key not in tensors]

    def _load(
        self, given: dict[int, dict[str, Tensor]], absent: dict[int, list[str]], prefix: str, assign: bool
    ) -> None:
        """Checks every expert before it stores any. A tensor that is absent keeps its value."""
        given = {expert: tensors for expert, tensors in given.items() if tensors}
        named = [each for tensors in given.values() for each in tensors.items()]
        for key, tensor in named:
            if not isinstance(tensor, Tensor) or tensor.is_meta:
                kind = "on the meta device" if isinstance(tensor, Tensor) else f"a {type(tensor).__name__}"
                raise ValueError(f"{key} is {kind}, but must be a tensor with data")
        if named and self._global_scales.is_meta:
            if not assign:
                raise ValueError(
                    f"{named[0][0]} cannot be copied to the meta device; call to_empty or pass assign=True"
                )
            self.to_empty(device=named[0][1].device)
        if assign and not self.experts and self._global_scales.is_meta:
            self.to_empty(device="cpu")  # empty buffers, which would keep the model from moving

        checked = {}
        for expert, tensors in given.items():
            held = self._tensors(expert, prefix) if absent[expert] else {}
            merged = tensors | {key: held[key] for key in absent[expert]}
            checked[expert] = [self._own_part(merged, f"{prefix}{expert}.", name) for name in PROJECTIONS]
        for expert, projections in checked.items():
            self._store(expert, projections)

    def _own_part(self, tensors: Mapping[str, Tensor], expert_prefix: str, name: str) -> Projection:
        """Takes a matrix of the owned channels as it is, and cuts them from one of the whole width."""
        prefix, is_down = f"{expert_prefix}{name}.", name == "down_proj"
        own, whole = (
            [self.hidden_size, width] if is_down else [width, self.hidden_size]
            for width in (len(self.inner), self.inner_size)
        )
        shape = list(shape_of(tensors, prefix))
        if shape == own:
            return projection_from(tensors, prefix)
        if shape != whole:
            allowed = own if own == whole else f"{own} or {whole}"
            raise ValueError(f"{prefix}* hold a {shape} matrix, but must hold {allowed}")
        channels = slice(self.inner.start, self.inner.stop)
        return projection_from(tensors, prefix, **{"columns" if is_down else "rows": channels})

    def __getstate__(self) -> dict[str, Any]:
        # As bytes, since plain pickle cannot read float8 tensors back.
        weights = {
            expert: [
                (each.values, each.mask, each.scales.view(torch.uint8), each.global_scale, each.input_scale)
                for each in self._fetch(expert)
            ]
            for expert in self.experts
        }
        others = {name: buffer for name, buffer in self._buffers.items() if name not in BUFFERS}
        return {**torch.nn.Module.__getstate__(self), "_buffers": others, "weights": weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        weights = state.pop("weights")
        torch.nn.Module.__setstate__(self, state)
        device = weights[self.experts[0]][0][0].device
        self._allocate(device)
        if device.type != "meta":
            for expert, projections in weights.items():
                self._store(expert, [Projection(*each) for each in projections])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies the buffers as they are, where a pickle would unpack them."""
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(torch.nn.Module.__getstate__(self), memo))
        return twin
