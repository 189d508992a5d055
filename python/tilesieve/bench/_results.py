"""The result file of one operator family on one machine."""

import json
import re
from pathlib import Path
from typing import TypedDict, cast

RESULTS_FOLDER = Path("benchmarks/results")
OURS = "tilesieve"
_PARTIAL = ".partial.json"


class Timing(TypedDict):
    """Milliseconds a call."""

    median: float
    lower_quartile: float
    upper_quartile: float
    calls: int


class Memory(TypedDict):
    """Device bytes over one call, with its backward pass if it has one."""

    peak: int
    scratch: int  # the peak less weights, inputs, outputs and gradients


class Yardstick(TypedDict):
    """Tilesieve on another case, timed in turn with this one."""

    case: str
    flops: dict[str, int]  # by phase
    timings: dict[str, Timing]  # by phase


class Machine(TypedDict):
    """Where the rows were measured, and with what."""

    date: str
    gpu: str | None
    cpu: str
    cpu_threads: int
    versions: dict[str, str]


class _Extras(TypedDict, total=False):
    """What only some rows have."""

    memory: Memory | None
    peaks: dict[str, int]  # by contender: device bytes over a step
    yardstick: Yardstick | None
    bytes: dict[str, int]  # by phase: those that no kernel could avoid moving
    copy_bandwidth: float  # bytes read plus bytes written in a second
    tensor_rate: float  # dense bf16 FLOP/s; the report adds it, and no file holds it
    machine: Machine  # of a row that was merged in from a later run


class Row(_Extras):
    """What one case measured."""

    case: str
    group: str
    shape: dict[str, int | str]
    flops: dict[str, int]  # by phase
    timings: dict[str, dict[str, Timing]]  # by contender, then phase
    failures: dict[str, str]  # by contender: why it has no timing
    errors: dict[str, float]  # by tensor or by contender, against float64
    correct: bool


class Results(TypedDict):
    """The contents of a result file."""

    family: str
    machine: Machine
    rows: list[Row]


def _stem(results: Results) -> str:
    name = f"{results['family']} {results['machine']['gpu'] or 'cpu'}"
    return re.sub(r"\W+", "-", name.lower())


def complete_path(results: Results) -> Path:
    """Return the place of a finished run of every case beside every peer."""
    return RESULTS_FOLDER / f"{_stem(results)}.json"


def partial_path(results: Results) -> Path:
    """Return the place of any other run, which the report leaves out."""
    return RESULTS_FOLDER / f"{_stem(results)}{_PARTIAL}"


def save(results: Results, path: Path) -> None:
    """Write the file, and the folders above it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


def load(path: Path) -> Results:
    """Read one file."""
    try:
        results = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    if not isinstance(results, dict) or not results.keys() >= Results.__required_keys__:
        raise ValueError(f"{path} is not a result file of `tilesieve bench`")
    return cast(Results, results)


def load_complete(folder: Path) -> dict[str, Results]:
    """Read the complete runs in a folder, by file stem."""
    paths = [path for path in sorted(folder.glob("*.json")) if not path.name.endswith(_PARTIAL)]
    return {path.stem: load(path) for path in paths}
