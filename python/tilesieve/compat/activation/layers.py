"""The package's modules."""

import torch
from torch import Tensor, nn

from tilesieve.compat.activation import _functions

__all__ = ["FusedAddRMSNorm", "FusedMulGroupedPolyNorm", "FusedMulPolyNorm", "PolyNorm", "RMSNorm"]


class _RMSParameters(nn.Module):
    def __init__(self, dim: int, eps: float = 1e-6, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(dim, dtype=dtype))
        self.eps = eps
        _RMSParameters.reset_parameters(self)  # a subclass's own may need what its __init__ has yet to make

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def extra_repr(self) -> str:
        return f"{self.weight.numel()}, eps={self.eps}"


class _PolyParameters(nn.Module):
    def __init__(self, table: tuple[int, ...], eps: float, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(*table, 3, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(*table, 1, dtype=dtype))
        self.eps = eps
        _PolyParameters.reset_parameters(self)

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 1 / 3)
        nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"eps={self.eps}"


class RMSNorm(_RMSParameters):
    def forward(self, x: Tensor) -> Tensor:
        return _functions.rms_norm(x, self.weight, self.eps)


class FusedAddRMSNorm(_RMSParameters):
    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return _functions.fused_add_rms_norm(x, residual, self.weight, self.eps)


class PolyNorm(_PolyParameters):
    def __init__(self, eps: float = 1e-6, dtype: torch.dtype = torch.float32) -> None:
        super().__init__((), eps, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return _functions.poly_norm(x, self.weight, self.bias, self.eps)


class FusedMulPolyNorm(_PolyParameters):
    def __init__(self, eps: float = 1e-6, dtype: torch.dtype = torch.float32) -> None:
        super().__init__((), eps, dtype)

    def forward(self, x: Tensor, mul: Tensor) -> Tensor:
        return _functions.fused_mul_poly_norm(x, mul, self.weight, self.bias, self.eps)


class FusedMulGroupedPolyNorm(_PolyParameters):
    def __init__(self, num_experts: int, eps: float = 1e-6, dtype: torch.dtype = torch.float32) -> None:
        super().__init__((num_experts,), eps, dtype)

    def forward(
        self,
        x: Tensor,
        mul: Tensor,
        offsets: Tensor,
        expert_offset: int = 0,
        scores: Tensor | None = None,
        hidden_clamp: float | None = None,
    ) -> Tensor:
        return _functions.fused_mul_grouped_poly_norm(
            x, mul, self.weight, self.bias, offsets, self.eps, expert_offset, scores, hidden_clamp
        )
