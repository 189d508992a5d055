"""Defines operators in torch.ops.paired_nvfp4, which only one package in a process can own."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_CONFLICT = (
    "paired_nvfp4_kernels and Tilesieve's drop-in module both define torch.ops.paired_nvfp4, so a process "
    "can load only one; call tilesieve.compat.install() before anything imports paired_nvfp4_kernels"
)


class _OriginalGuard:
    """The original's extension would abort the process on finding its operators defined."""

    def find_spec(self, fullname: str, *_: object) -> None:
        if fullname.startswith("paired_nvfp4_kernels._C"):
            raise ImportError(_CONFLICT)


if hasattr(torch.ops.paired_nvfp4, "group_mm"):
    raise ImportError(_CONFLICT)
sys.meta_path.insert(0, _OriginalGuard())
_library = torch.library.Library("paired_nvfp4", "FRAGMENT")

Kernel = Callable[..., Any]


def _dense(argument: object) -> object:
    if not isinstance(argument, Tensor) or (argument.is_contiguous() and argument.data_ptr() % 16 == 0):
        return argument
    return argument.clone(memory_format=torch.contiguous_format)


def operator(schema: str, fake: Kernel | None = None) -> Callable[[Kernel], None]:
    """The kernel gets every argument, defaults included, and its tensors are contiguous and aligned."""
    name = _library.define(schema, tags=torch.Tag.pt2_compliant_tag)
    parameters = torch._C.parse_schema(schema).arguments
    defaults = [parameter.default_value for parameter in parameters]
    writes_first = "(a!)" in schema

    def register(kernel: Kernel) -> None:
        def call(*arguments: Any) -> Any:
            dense = [*map(_dense, arguments), *defaults[len(arguments) :]]
            try:
                results = kernel(*dense)
            except ValueError as error:
                raise RuntimeError(f"{name}: {error}") from None
            if writes_first and dense[0] is not arguments[0]:
                arguments[0].copy_(dense[0])
            return results

        _library.impl(name, call, "CompositeExplicitAutograd")
        if fake is not None:
            torch.library.register_fake(f"paired_nvfp4::{name}", fake, lib=_library)

    return register
