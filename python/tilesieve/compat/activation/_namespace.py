"""Defines operators in torch.ops._activation, which only one package in a process can own."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ExtensionFileLoader, PathFinder
from typing import Any

import torch

_CONFLICT = (
    "Motif's activation and Tilesieve's drop-in module both define torch.ops._activation, so a process can "
    "load only one; call tilesieve.compat.install() before anything imports activation"
)


class _OriginalGuard:
    """The original's extension would abort the process on finding its operators defined."""

    def find_spec(self, fullname: str, path: Sequence[str] | None = None, *_: object) -> None:
        if fullname in ("_activation", "activation._activation"):
            spec = PathFinder.find_spec(fullname, path)
            if spec is not None and isinstance(spec.loader, ExtensionFileLoader):
                raise ImportError(_CONFLICT)


ops = torch.ops._activation
if hasattr(ops, "poly_norm"):
    raise ImportError(_CONFLICT)
# Behind the finder of install(), which answers for `_activation` itself.
sys.meta_path.insert(sys.meta_path.index(PathFinder), _OriginalGuard())
_library = torch.library.Library("_activation", "FRAGMENT")

Kernel = Callable[..., Any]


def operator(schema: str, fake: Kernel = lambda *_: None) -> Callable[[Kernel], None]:
    """Defines an operator that calls the C++ library, and has no gradient."""
    name = _library.define(schema, tags=torch.Tag.pt2_compliant_tag)

    def register(kernel: Kernel) -> None:
        _library.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"_activation::{name}", fake, lib=_library)

    return register


def composite(schema: str, function: Kernel) -> None:
    """Defines an operator over our own, whose gradients, fake kernels and sharding rules it inherits."""
    name = _library.define(schema, tags=torch.Tag.pt2_compliant_tag)
    _library.impl(name, function, "CompositeImplicitAutograd")
