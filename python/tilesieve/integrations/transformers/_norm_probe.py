"""Finds out whether a layer is a plain RMSNorm, by trying its code on the CPU with made-up weights."""

import copy
import functools
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_ANY_WIDTH = (7, 1031)  # primes, so that no grouping fits both
_LEADING_AXES = ((12,), (3, 4), (2, 3, 2))
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_MODULE_FIELDS = frozenset(vars(nn.Module()))

RESULT_DTYPES: dict[str, Callable[[torch.dtype, torch.dtype], torch.dtype]] = {
    "input": lambda x, _: x,
    "promoted": lambda x, weight: x if x == weight else torch.promote_types(x, weight),
    "weight": lambda _, weight: weight,
    "float32": lambda *_: torch.float32,
}


@dataclass(frozen=True)
class Formula:
    weight: str | None  # the parameter's name
    eps: str | float  # the attribute's name, or the value if no attribute holds it
    result_dtype: str  # a key of RESULT_DTYPES


class _DiffersError(Exception):
    pass


class _ArithmeticOnly(TorchDispatchMode):
    """Stops random draws, branches on values, collectives and foreign kernels before they run."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        unpredictable = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output}
        if func.namespace != "aten" or unpredictable.intersection(func.tags):
            raise _DiffersError
        return func(*args, **kwargs or {})


def _run(layer: nn.Module, x: Tensor, weight: Tensor, **changes: object) -> Tensor:
    """Runs the class's forward on a twin, so that neither the layer nor its hooks notice."""
    own = {name: value for name, value in vars(layer).items() if name not in _MODULE_FIELDS} | changes
    twin = object.__new__(type(layer))
    nn.Module.__init__(twin)
    vars(twin).update({k: copy.copy(v) if isinstance(v, list | dict | set) else v for k, v in own.items()})
    parameters: Any = {name: None if p is None else weight for name, p in layer._parameters.items()}
    twin._parameters, twin._buffers, twin._modules = parameters, dict(layer._buffers), dict(layer._modules)
    before = dict(vars(twin))
    with _ArithmeticOnly():  # type: ignore[no-untyped-call]
        y: Tensor = type(layer).forward(twin, x)
    # What a layer notes down during a call would be lost by the swap.
    if y.shape != x.shape or vars(twin) != before or any(vars(twin)[k] != v for k, v in own.items()):
        raise _DiffersError
    return y


def _measured_eps(layer: nn.Module, width: int, **changes: object) -> float:
    """Far below the root of eps, a norm only divides by that root."""
    tiny = 2.0**-50
    x = torch.full((1, 1, width), tiny, dtype=torch.float32)
    y = _run(layer, x, torch.ones(width, dtype=torch.float32), **changes)
    return max((tiny / y[0, 0, 0].item()) ** 2 - tiny**2, 0)


def _eps_source(layer: nn.Module, width: int, eps: float) -> str | float:
    for name, value in vars(layer).items():
        holds_it = isinstance(value, float) and abs(value - eps) <= 1e-5 * eps
        if holds_it and abs(_measured_eps(layer, width, **{name: 0.25}) - 0.25) < 1e-5:
            return name
    return float(f"{eps:.6g}")


@functools.lru_cache(maxsize=8)
def _samples(width: int) -> tuple[Tensor, Tensor]:
    """Twelve rows and a weight. The rows are off centre and of very different sizes, and one has a spike."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(13, width, generator=generator, dtype=torch.float32) + 0.5
    rows[0, 0] = 1000
    sizes = torch.tensor([1e-2, 1e-6, 1e-4, 1e-3, 1e-2, 0.1, 1, 1, 10, 1e3, 1e5, 1e8], dtype=torch.float32)
    return rows[:12] * sizes[:, None], 3 * rows[12]


def _definition(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.double()
    return weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _require_close(given: Tensor, true: Tensor, tolerance: float) -> None:
    if not ((given - true).norm(dim=-1) <= tolerance * true.norm(dim=-1)).all():
        raise _DiffersError


def _check_values_and_gradients(layer: nn.Module, width: int, eps: float, weighted: bool) -> None:
    rows, weight = _samples(width)
    weight = weight.clone().requires_grad_() if weighted else torch.ones_like(weight)
    for leading, training in zip(_LEADING_AXES, (False, True, False), strict=True):
        x = rows.view(*leading, width).clone().requires_grad_()
        y, true = _run(layer, x, weight, training=training), _definition(x, weight, eps)
        _require_close(y, true, _TOLERANCES[torch.float32])
        d_y = rows[6:8].repeat(6, 1).flip(-1).view_as(x)
        inputs = (x, weight) if weighted else (x,)
        for given, wanted in zip(*(torch.autograd.grad(out, inputs, d_y) for out in (y, true)), strict=True):
            _require_close(given, wanted, 1e-3)


def _result_dtype(layer: nn.Module, width: int, eps: float, weighted: bool) -> str:
    rows, weight = _samples(width)
    rows, weight = rows[None, 3:8], weight if weighted else torch.ones_like(weight)
    found = {}
    for x_dtype in _DTYPES:
        for weight_dtype in _DTYPES if weighted else (x_dtype,):
            # float16 would lose the squares of the small rows, in a layer that does not widen them.
            x = (rows[:, 2:] if x_dtype == torch.float16 else rows).to(x_dtype)
            y = _run(layer, x, weight.to(weight_dtype), training=False)
            tolerance = max(_TOLERANCES[x_dtype], _TOLERANCES[weight_dtype])
            _require_close(y, _definition(x, weight.to(weight_dtype), eps), tolerance)
            found[x_dtype, weight_dtype] = y.dtype
    for name, rule in RESULT_DTYPES.items():
        if all(rule(*pair) == dtype for pair, dtype in found.items()):
            return name
    raise _DiffersError


def _widths_to_try(layer: nn.Module) -> tuple[int, ...]:
    """Empty if the layer takes or holds anything beyond one input and one weight for each column."""
    _self, *arguments = inspect.signature(type(layer).forward).parameters.values()
    if [argument.kind for argument in arguments] != [inspect.Parameter.POSITIONAL_OR_KEYWORD]:
        return ()
    held = (*layer.children(), *layer.buffers(), *vars(layer).values())
    if any(isinstance(each, Tensor | nn.Module) for each in held):
        return ()
    weights = [weight for weight in layer._parameters.values() if weight is not None]
    shape = weights[0].shape if weights else getattr(layer, "normalized_shape", None)
    if shape is None:
        return _ANY_WIDTH
    sizes = (shape,) if isinstance(shape, int) else tuple(shape)
    # A weight of one element would be broadcast.
    return sizes if len(weights) <= 1 and len(sizes) == 1 and sizes[0] > 1 else ()


def _probe(layer: nn.Module) -> Formula:
    if not (widths := _widths_to_try(layer)):
        raise _DiffersError
    weight = next((name for name, _ in layer.named_parameters()), None)
    eps = _measured_eps(layer, widths[0])
    for width in widths:
        _check_values_and_gradients(layer, width, eps, weight is not None)
    result_dtype = _result_dtype(layer, widths[0], eps, weight is not None)
    return Formula(weight, _eps_source(layer, widths[0], eps), result_dtype)


def formula_of(layer: nn.Module) -> Formula | None:
    """None unless the layer computes weight * x / sqrt(mean(x^2) + eps) over the last axis."""
    with (
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        try:
            return _probe(layer)
        except Exception:  # another kind of layer may fail on these inputs in any way
            return None
