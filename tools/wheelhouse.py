"""wheelhouse/, which serves a GPU machine that has PyTorch and no network.

tilesieve-*.whl   our wheel
sources.sha256    a digest of the sources that it was built from
kernels.zip       a kernel cache
python3.X/        wheels of the small packages that running, testing and rebuilding need
"""

import functools
import hashlib
import platform
import shutil
import zipfile

from tools import environment, native
from tools.environment import BUILD, PYTHON, ROOT, SITE_PACKAGES, WHEELHOUSE, pip, run

_SOURCES = (
    "CMakeLists.txt",
    "pyproject.toml",
    *(f"{top}/**/*" for top in ("cmake", "include", "kernels", "python", "src")),
)
_GENERATED = {"__pycache__", "_bundle"}
_DIGEST = WHEELHOUSE / "sources.sha256"
_KERNEL_ARCHIVE = WHEELHOUSE / "kernels.zip"
_KERNELS = BUILD / "kernels"
_UNPACKED = BUILD / "unpacked"
_CACHE_CHOICE = SITE_PACKAGES / "tilesieve_cache.pth"
_MAX_BYTES = 50_000_000
_GLIBC_MINORS = range(17, 36)  # pip matches a manylinux tag exactly, so each must be named


def _source_digest() -> str:
    """Of contents, since a copied tree keeps neither its file times nor, perhaps, .git."""
    digest = hashlib.sha256()
    for path in sorted(path.relative_to(ROOT) for pattern in _SOURCES for path in ROOT.glob(pattern)):
        if _GENERATED.isdisjoint(path.parts) and (ROOT / path).is_file():
            digest.update(bytes(path) + hashlib.sha256((ROOT / path).read_bytes()).digest())
    return digest.hexdigest()


def _unpack_wheel() -> None:
    (wheel,) = WHEELHOUSE.glob("tilesieve-*.whl")
    shutil.rmtree(_UNPACKED, ignore_errors=True)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(_UNPACKED)


def _download(python_version: str) -> None:
    folder = environment.wheel_folder(python_version)
    # Header packages come without their dependencies, which are large and of no use to us.
    with_dependencies = [*environment.requirements("test"), *native.BACKEND_PACKAGES]
    record = folder / "requirements.txt"
    wanted = "\n".join(with_dependencies + native.HEADER_PACKAGES)
    if record.exists() and record.read_text() == wanted:
        return
    print(f"Downloading wheels for Python {python_version}")
    for old in WHEELHOUSE.glob("python3.*"):
        shutil.rmtree(old)
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    options = [f"--dest={folder}", f"--python-version={python_version}", "--only-binary=:all:"]
    options += [f"--platform={tag}_{platform.machine()}" for tag in tags]
    pip("download", *options, "--no-deps", *native.HEADER_PACKAGES)
    pins = [name for name in native.HEADER_PACKAGES if name.startswith("apache-tvm-ffi")]
    pip("download", *options, *with_dependencies, *pins)
    record.write_text(wanted)


def fill(python_version: str, architecture: str, kernel_patterns: list[str]) -> None:
    environment.install("demo")  # PyTorch brings the NVRTC whose version the cache keys hold
    digest = _source_digest()
    for old in (_DIGEST, _CACHE_CHOICE):
        old.unlink(missing_ok=True)
    native.build_wheel(WHEELHOUSE)
    _download(python_version)

    # By way of the usual cache, so that only kernels whose sources changed are compiled again.
    _unpack_wheel()
    shutil.rmtree(_KERNELS, ignore_errors=True)
    options = [f"--arch={architecture}", f"--copy-to={_KERNELS}", *(f"--only={p}" for p in kernel_patterns)]
    run(PYTHON, "-m", "tilesieve", "precompile", *options, PYTHONPATH=str(_UNPACKED))
    shutil.make_archive(str(_KERNEL_ARCHIVE.with_suffix("")), "zip", _KERNELS)

    size = sum(path.stat().st_size for path in WHEELHOUSE.rglob("*"))
    print(f"wheelhouse/ holds {size / 1e6:.1f} MB, for Python {python_version} and {architecture}")
    if size > _MAX_BYTES:
        raise SystemExit(f"That is over {_MAX_BYTES / 1e6:.0f} MB; name fewer kernels with KERNELS=...")
    _DIGEST.write_text(digest)


@functools.cache
def is_usable() -> bool:
    if not environment.has_wheelhouse():
        return False
    if _DIGEST.exists() and _DIGEST.read_text() == _source_digest():
        return True
    print("The wheel in wheelhouse/ does not match these sources, so they will be built instead.")
    return False


def install() -> None:
    print("Using the wheel in wheelhouse/")
    _unpack_wheel()
    environment.import_package_from(_UNPACKED)


def use_kernels() -> None:
    """Make its kernels .venv's cache. Keys cover the sources, so one that is out of date never matches."""
    carried = environment.has_wheelhouse() and _KERNEL_ARCHIVE.exists()
    if carried:
        shutil.unpack_archive(_KERNEL_ARCHIVE, _KERNELS)
    line = f"import os; os.environ.setdefault('TILESIEVE_CACHE_DIR', {str(_KERNELS)!r})"
    _CACHE_CHOICE.write_text(line if carried else "")
