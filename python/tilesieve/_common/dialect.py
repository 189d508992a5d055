"""How a framework spells what the shared code needs, and the types and dtypes of operands."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from numbers import Real
from typing import Any, TypeAlias

Tensor: TypeAlias = Any  # of either framework. Shared code keeps to the methods that both spell alike.


class Dialect(ABC):
    def __init__(self, module: Any) -> None:
        self.module = module
        self.name: str = module.__name__
        self.tensor_type = module.Tensor
        # Every call needs these, and a module's attributes take longer to find.
        self.uint8, self.float32, self.float64 = module.uint8, module.float32, module.float64
        self.bfloat16, self.float8 = module.bfloat16, module.float8_e4m3fn

    @abstractmethod
    def library_for(self, x: Tensor) -> Any:
        """The C++ library, ready for a call on `x`."""

    @abstractmethod
    def device(self, name: Any = None) -> Any:
        """The device of that name, or the default one for a mask."""

    @abstractmethod
    def host_tensor(self, values: Sequence[Any]) -> Tensor: ...

    @abstractmethod
    def upload(self, values: Tensor, device: Any) -> Tensor:
        """Copy to the GPU without waiting for it."""

    @abstractmethod
    def is_compiling(self) -> bool: ...

    @abstractmethod
    def is_deterministic(self) -> bool:
        """Whether the user has asked for the same bits on every run."""

    @abstractmethod
    def without_autocast(self, x: Tensor) -> AbstractContextManager[object]: ...

    def require_tensor(self, name: str, x: object) -> None:
        if not isinstance(x, self.tensor_type):
            raise TypeError(f"{name} is a {type_name(x)}, but must be a tensor")

    def grid_of(self, name: str, x: Tensor) -> Sequence[int]:
        self.require_tensor(name, x)
        if not 4 <= x.ndim <= 6:
            raise ValueError(
                f"{name} has shape {list(x.shape)}, "
                "but must be [batch, *grid, heads, size] with 1 to 3 grid axes"
            )
        return x.shape[1:-2]  # type: ignore[no-any-return]

    def require_grid(self, name: str, x: Tensor, grid: Sequence[int]) -> None:
        """The library sees the grid flattened, so it could not tell 2 x 3 from 3 x 2."""
        if self.grid_of(name, x) != grid:
            raise ValueError(f"{name} has the grid {list(x.shape[1:-2])}, but must have {list(grid)}")

    def output_dtype(self, q: Tensor) -> Any:
        return self.bfloat16 if q.dtype == self.float8 else q.dtype

    def wide_dtype(self, x: Tensor) -> Any:
        return self.float64 if x.dtype == self.float64 else self.float32

    def widened(self, x: Tensor, operand: Tensor) -> Tensor:
        """`operand` in the type of the arithmetic on `x`. Integers are left for the library to refuse."""
        dtype = self.wide_dtype(x)
        return operand if operand.dtype is dtype or not operand.is_floating_point() else operand.to(dtype)

    def descale_tensors(self, descale: Sequence[object] | None, q: Tensor) -> tuple[Tensor, ...]:
        if descale is None:
            return None, None, None
        if not isinstance(descale, (tuple, list)) or len(descale) != 3:
            raise TypeError("descale must be None, or a tuple of three: the factors of q, k and v")
        return tuple(self._descale_tensor(name, each, q) for name, each in zip("qkv", descale, strict=True))

    def _descale_tensor(self, name: str, factor: object, q: Tensor) -> Tensor:
        if factor is None or isinstance(factor, self.tensor_type):
            return factor
        if not isinstance(factor, (float, int, Real)):
            raise TypeError(
                f"{name}'s descale is a {type_name(factor)}, but must be None, a float or a tensor"
            )
        return q.new_full((), float(factor), dtype=self.float32)


def type_name(value: object) -> str:
    """Both frameworks have a Tensor and a Mask, so those are named with their packages."""
    kind = type(value)
    return f"{kind.__module__}.{kind.__name__}" if kind.__name__ in ("Tensor", "Mask") else kind.__name__
