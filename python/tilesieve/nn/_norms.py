"""The norms as layers."""

from numbers import Integral

import torch
from torch import Tensor
from torch.nn import Parameter

from tilesieve.torch._norms import add_rms_norm, gated_poly_norm, grouped_poly_norm, poly_norm, rms_norm

_Device = torch.device | str | None


class _RMSLayer(torch.nn.Module):
    weight: Parameter | None

    def __init__(
        self,
        size: int,
        eps: float = 1e-6,
        *,
        elementwise_affine: bool = True,
        device: _Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        # torch.nn.RMSNorm takes a shape, and eps=None.
        if not isinstance(size, (int, Integral)) or eps is None:
            raise TypeError(f"size and eps are {size} and {eps}, but must be an integer and a number")
        if size < 1:
            raise ValueError(f"size is {size}, but must be at least 1")
        self.size, self.eps, self.elementwise_affine = size, eps, elementwise_affine
        weight = Parameter(torch.empty(size, device=device, dtype=dtype)) if elementwise_affine else None
        self.register_parameter("weight", weight)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.ones_(self.weight)

    def _weight_for(self, x: Tensor) -> Tensor | None:
        weight = self.weight
        # With a weight, the library makes this check.
        if weight is None and x.shape[-1:] != (self.size,):
            raise ValueError(f"x has shape {list(x.shape)}, but must be [..., {self.size}]")
        return weight

    def extra_repr(self) -> str:
        return f"{self.size}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class RMSNorm(_RMSLayer):
    """`tilesieve.rms_norm` over a last axis of `size`. `weight` starts at 1, if `elementwise_affine`."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self._weight_for(x), self.eps)


class AddRMSNorm(_RMSLayer):
    """`tilesieve.add_rms_norm`, with the arguments and parameters of `RMSNorm`."""

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the norm of the sum, and the sum."""
        return add_rms_norm(x, residual, self._weight_for(x), self.eps)


class _PolyLayer(torch.nn.Module):
    def __init__(
        self, table: tuple[int, ...], eps: float, device: _Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.eps = eps
        self.weight = Parameter(torch.empty(*table, 3, device=device, dtype=dtype))
        self.bias = Parameter(torch.empty(*table, 1, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.weight, 1 / 3)
        torch.nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"eps={self.eps}"


class PolyNorm(_PolyLayer):
    """`tilesieve.poly_norm`. `weight` [3] starts at 1/3, and `bias` [1] at 0."""

    def __init__(
        self, eps: float = 1e-6, *, device: _Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__((), eps, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return poly_norm(x, self.weight, self.bias, self.eps)


class GatedPolyNorm(_PolyLayer):
    """`tilesieve.gated_poly_norm`, with the parameters of `PolyNorm`."""

    def __init__(
        self, eps: float = 1e-6, *, device: _Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__((), eps, device, dtype)

    def forward(self, x: Tensor, mul: Tensor) -> Tensor:
        return gated_poly_norm(x, mul, self.weight, self.bias, self.eps)


class GroupedPolyNorm(_PolyLayer):
    """`tilesieve.grouped_poly_norm`. `weight` [experts, 3] starts at 1/3, and `bias` [experts, 1] at 0."""

    def __init__(
        self,
        experts: int,
        eps: float = 1e-6,
        *,
        clamp: float | None = None,
        device: _Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if experts < 1:
            raise ValueError(f"experts is {experts}, but must be at least 1")
        super().__init__((experts,), eps, device, dtype)
        self.experts, self.clamp = experts, clamp

    def forward(
        self,
        x: Tensor,
        mul: Tensor,
        offsets: Tensor | None = None,
        *,
        first_expert: int = 0,
        ids: Tensor | None = None,
        expert_map: Tensor | None = None,
        scores: Tensor | None = None,
    ) -> Tensor:
        return grouped_poly_norm(
            x,
            mul,
            self.weight,
            self.bias,
            self.eps,
            offsets=offsets,
            first_expert=first_expert,
            ids=ids,
            expert_map=expert_map,
            scores=scores,
            clamp=self.clamp,
        )

    def extra_repr(self) -> str:
        return f"{self.experts}, eps={self.eps}, clamp={self.clamp}"
