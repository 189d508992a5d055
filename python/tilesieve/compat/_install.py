"""Makes the import names and version metadata of the replaced packages resolve to our drop-in modules."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType


@dataclass(frozen=True)
class Package:
    name: str  # of the distribution
    version: str | None  # the release whose interface the drop-in module follows, if that is known
    module: str
    import_names: tuple[str, ...]


PACKAGES = (
    Package("flashmask", "4.0.0", "tilesieve.compat.flashmask", ("flashmask",)),
    Package("natten", "0.21.6", "tilesieve.compat.natten", ("natten",)),
    Package(
        "paired_nvfp4_kernels", "0.14.0", "tilesieve.compat.paired_nvfp4_kernels", ("paired_nvfp4_kernels",)
    ),
    Package("activation", None, "tilesieve.compat.activation", ("activation", "_activation")),
)
_DINAT = "transformers.models.dinat.modeling_dinat"


def _is_namesake(name: str) -> bool:
    """Many programs have an `activation` of their own, which must go on working beside the other drop-ins."""
    if name not in ("activation", "_activation"):
        return False
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None) if module else importlib.machinery.PathFinder.find_spec(name)
    if spec is None or spec.origin is None:  # a bare folder counts only once it has been imported
        return module is not None
    if name == "_activation" and isinstance(spec.loader, importlib.machinery.ExtensionFileLoader):
        return False
    source = Path(spec.origin)
    return not (source.name == "__init__.py" and source.is_file() and b"poly_norm" in source.read_bytes())


def _drop_in_name(import_name: str) -> str | None:
    top, dot, rest = import_name.partition(".")
    if _is_namesake(top):
        return None
    return next((package.module + dot + rest for package in PACKAGES if top in package.import_names), None)


def _normalised(distribution_name: str) -> str:
    return re.sub(r"[-_.]+", "-", distribution_name).lower()


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, package: Package) -> None:
        self._texts = {
            "METADATA": (
                f"Metadata-Version: 2.1\nName: {package.name}\nVersion: {package.version}\n"
                f"Summary: Provided by {package.module}\n"
            ),
            "top_level.txt": "\n".join(package.import_names),
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


class _AliasLoader(importlib.abc.Loader):
    def __init__(self, target: str) -> None:
        self._target = target

    def exec_module(self, module: ModuleType) -> None:
        # An import returns what it finds in sys.modules afterwards, so both names share one module object.
        sys.modules[module.__name__] = importlib.import_module(self._target)


def _repair_dinat(module: ModuleType) -> None:
    from tilesieve.compat.natten import _dinat  # only now, since it loads PyTorch

    _dinat.repair(module)


class _DinatLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _repair_dinat(module)


def _dinat_spec(path: Sequence[str] | None) -> importlib.machinery.ModuleSpec | None:
    spec = importlib.machinery.PathFinder.find_spec(_DINAT, path)
    if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
        return None
    spec.loader = _DinatLoader(_DINAT, spec.loader.path)
    return spec


class _Finder(importlib.metadata.DistributionFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname == _DINAT:
            return _dinat_spec(path)
        name = _drop_in_name(fullname)
        if name is None or (ours := importlib.util.find_spec(name)) is None:
            return None
        spec = importlib.machinery.ModuleSpec(fullname, _AliasLoader(name), origin=ours.origin)
        spec.submodule_search_locations = ours.submodule_search_locations
        return spec

    def find_distributions(
        self, context: importlib.metadata.DistributionFinder.Context | None = None
    ) -> Iterator[importlib.metadata.Distribution]:
        wanted = context.name if context else None
        for package in PACKAGES:
            if package.version and (wanted is None or _normalised(wanted) == _normalised(package.name)):
                yield _Distribution(package)


_FINDER = _Finder()


def install() -> None:
    """Makes `import flashmask` give `tilesieve.compat.flashmask`, and so on, in this process from now on.

    `importlib.util.find_spec` and `importlib.metadata` then report the packages as installed. An installed
    original is shadowed, but an unrelated module named `activation` is not. Calling this again is harmless.

    It also replaces the attention step of Hugging Face's DiNAT, which gives NATTEN its axes in the wrong
    order. It does so when that model is imported, or at once if it has been.

    Raises:
        ImportError: if an original has been imported already, since its users would go on calling it.
    """
    for package in PACKAGES:
        for name in package.import_names:
            module = sys.modules.get(name)
            if module is not None and module.__name__ != package.module and not _is_namesake(name):
                raise ImportError(
                    f"{module!r} is already imported; call tilesieve.compat.install() before importing {name}"
                )
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    if _DINAT in sys.modules:
        _repair_dinat(sys.modules[_DINAT])
