"""Copy the CUTLASS and CCCL headers that the kernels reach, with their licences, for installing.

Usage: copy_headers.py KERNELS CUTLASS CCCL DESTINATION
"""

import re
import shutil
import sys
from collections.abc import Iterator
from importlib.metadata import distributions
from pathlib import Path

# Every branch of every conditional counts: which are taken depends on the user's NVRTC and GPU.
INCLUDE = re.compile(rb'^\s*#\s*include\s*(?:["<](.+?)[">]|CUDA_STD_HEADER\((\w+)\))', re.MULTILINE)


def included_names(header: Path) -> Iterator[str]:
    for name, standard_header in INCLUDE.findall(header.read_bytes()):
        yield (name or b"cuda/std/" + standard_header).decode()


def reachable(sources: list[Path], roots: list[Path]) -> set[Path]:
    found: set[Path] = set()
    pending = list(sources)
    while pending:
        header = pending.pop()
        for name in included_names(header):
            for path in {(base / name).resolve() for base in (header.parent, *roots)} - found:
                if path.is_file():
                    found.add(path)
                    pending.append(path)
    return found


def copy_licence(package: str, headers: Path, destination: Path) -> None:
    installed = next(iter(distributions(name=package, path=[str(folder) for folder in headers.parents])))
    (licence,) = (file for file in installed.files or () if file.parent.name == "licenses")
    shutil.copyfile(licence.locate(), destination / f"LICENSE.{package}")


def main(kernels: Path, cutlass: Path, cccl: Path, destination: Path) -> None:
    shutil.rmtree(destination, ignore_errors=True)
    headers = reachable([path for path in kernels.rglob("*") if path.is_file()], [cutlass, cccl])
    for root, folder in ((cutlass, destination), (cccl, destination / "cccl")):
        for header in headers:
            if header.is_relative_to(root):
                copy = folder / header.relative_to(root)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(header, copy)
    copy_licence("nvidia-cutlass", cutlass, destination)
    copy_licence("nvidia-cuda-cccl", cccl, destination)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
