"""Moves a model's RMSNorm layers onto our kernel.

Each layer stays the same object and becomes an instance of a subclass of its class. So it keeps its
parameters, hooks and attributes, and code that looks for its class, or its class's name, still finds it.
"""

import functools
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

import tilesieve as ts
from tilesieve.integrations.transformers._norm_probe import RESULT_DTYPES, Formula, formula_of


class _Swapped(nn.Module):
    _tilesieve_formula: Formula
    _tilesieve_original: type[nn.Module]

    def forward(self, *by_position: Tensor, **by_name: Tensor) -> Tensor:
        (x,) = (*by_position, *by_name.values())  # each class has its own name for the input
        formula = self._tilesieve_formula
        eps = getattr(self, formula.eps) if isinstance(formula.eps, str) else formula.eps
        weight = None if formula.weight is None else getattr(self, formula.weight)
        dtype = RESULT_DTYPES[formula.result_dtype](x.dtype, x.dtype if weight is None else weight.dtype)
        if x.dtype != dtype:
            x = x.to(torch.promote_types(x.dtype, dtype))
        y = ts.rms_norm(x, weight, eps)
        return y if y.dtype == dtype else y.to(dtype)

    def _get_name(self) -> str:
        return f"Tilesieve{type(self).__name__}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        # pickle could not import the subclass by name.
        return _blank, (self._tilesieve_original,), self.__getstate__()  # type: ignore[no-untyped-call]


@functools.cache
def _subclass(original: type) -> type[_Swapped]:
    fields = {"__module__": __name__, "_tilesieve_original": original}
    return type(original.__name__, (_Swapped, original), fields)


def _blank(original: type) -> _Swapped:
    """Pickles refer to this function by name."""
    return object.__new__(_subclass(original))


def _swap(layer: nn.Module) -> bool:
    if isinstance(layer, _Swapped | ts.nn.RMSNorm | torch.jit.ScriptModule):
        return False
    # accelerate's hooks stand in for forward, and call the one that they found as _old_forward.
    slot = "_old_forward" if "_old_forward" in vars(layer) else "forward"
    if getattr(layer, slot) != MethodType(type(layer).forward, layer):
        return False  # someone has patched this one layer, so its class does not say what it computes
    if (formula := formula_of(layer)) is None:
        return False
    original: type = type(layer)
    layer.__class__ = _subclass(original)
    vars(layer)["_tilesieve_formula"] = formula
    if slot in vars(layer):
        vars(layer)[slot] = MethodType(_Swapped.forward, layer)
    return True


def swap_rms_norms(model: nn.Module) -> list[str]:
    """Makes the model's RMSNorm layers call `tilesieve.rms_norm`, in place, and returns their names.

    A layer is swapped if trying it shows that it computes `weight * x / sqrt(mean(x^2) + eps)` over the last
    axis, with or without a weight. All others are left alone, as are those that were swapped before.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    return [name for name, layer in model.named_modules() if _swap(layer)]
