"""Our files in the cache folder, which may hold other people's too."""

import re
from pathlib import Path

from tilesieve._native import library

# As src/runtime/cache.cpp and src/moe/native.cpp name them. A killed writer may leave a draft or a lock.
_KEYED = r"\.sm_\d+a?\.[0-9a-f]{32}"
_KINDS = {
    "kernel": re.compile(rf"[\w.]+{_KEYED}\.kernel"),
    "record": re.compile(rf"native_fp4{_KEYED}\.passed"),
    "leftover": re.compile(rf"[\w.]+{_KEYED}\.(lock|(kernel|passed)\.\d+\.tmp)"),
}


def cache_folder() -> Path:
    if folder := str(library().cache_folder()):
        return Path(folder)
    raise RuntimeError("there is no home folder to keep a cache in; set TILESIEVE_CACHE_DIR")


def cache_files(kind: str) -> list[Path]:
    """Those of a kind: "kernel", "record" of a passed self-test, or "leftover"."""
    folder = cache_folder()
    paths = folder.iterdir() if folder.exists() else ()
    return sorted(path for path in paths if _KINDS[kind].fullmatch(path.name) and path.is_file())


def describe_kernels(files: list[Path]) -> str:
    megabytes = sum(file.stat().st_size for file in files) / 1e6
    return f"{len(files)} kernel{'s' * (len(files) != 1)} ({megabytes:.1f} MB)"
