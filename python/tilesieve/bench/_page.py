"""The performance page and its charts, as a pure function of the result files."""

import textwrap
from pathlib import Path

from tilesieve.bench import _limits
from tilesieve.bench._attention import report as attention
from tilesieve.bench._chart import draw
from tilesieve.bench._goals import Standing, ranking
from tilesieve.bench._models import report as models
from tilesieve.bench._moe import report as moe
from tilesieve.bench._neighborhood import report as neighborhood
from tilesieve.bench._norm import report as norm
from tilesieve.bench._parallel import report as parallel
from tilesieve.bench._results import RESULTS_FOLDER, Machine, Results, load_complete

_DOCS_FOLDER = Path("docs")
FAMILIES = {
    "attention": attention,
    "models": models,
    "moe": moe,
    "neighborhood": neighborhood,
    "norm": norm,
    "parallel": parallel,
}

_INTRODUCTION = """\
<!-- Written by `tilesieve bench report` from benchmarks/results/. Do not edit. -->
# Performance

A speed-up is the peer's time over Tilesieve's, so anything below 1.00x is a loss. A floor is
the least that a case should reach. Each GPU row gives its share of [the hardware limit](#the-hardware-limit).
The [method](#method) and the [commands](#running-the-benchmark) follow the results."""

_METHOD = """\
## Method

- Each time is a median of 5 to 50 samples on normally distributed data, after a warm-up. The result
  files hold the quartiles too.
- The contenders of a case take turns in one process, so a clock that sags under load slows all.
- On a GPU, CUDA events time each sample, and the host runs ahead of the GPU, so its own time is not
  counted. On the CPU, a wall clock times each call.
- Tilesieve's results are checked before they are timed, the operators' against float64, and a wrong
  one fails the run. A peer that raises an error, or whose output is wrong, is recorded as failed.
- `pip install fa3-fwd liger-kernel` adds those two peers. A run without them is complete all the same."""

_COMMANDS = """\
## Running the benchmark

```sh
{}
tilesieve bench merge FILE                     # publish the rows of a run of some cases
tilesieve bench report                         # rewrite this page and its charts
```

Run these at the top of the repository. Without a Hopper GPU only the CPU cases run.

Rows are saved as they are measured, to `benchmarks/results/FAMILY-DEVICE.partial.json` or to the
file that `--output` names. A run of every case beside every peer that finishes with no wrong result
then renames the partial file to `FAMILY-DEVICE.json`. The report leaves partial files out. `merge`
puts the rows of any other run into that file, and keeps the rest; this page then dates them apart.
The section on bounds is `benchmarks/results/profiles.md`, which no run rewrites."""


def _circumstances(machine: Machine) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"on {machine['date']} with {versions}. CPU: {machine['cpu']}, {machine['cpu_threads']} threads."


def _provenance(results: Results) -> list[str]:
    """Return a paragraph for each run that the rows come from."""
    first = _circumstances(results["machine"])
    runs: dict[str, list[str]] = {}
    for row in results["rows"]:
        runs.setdefault(_circumstances(row.get("machine", results["machine"])), []).append(f"`{row['case']}`")
    whole = [f"Measured {first}"] if runs.pop(first, None) else []
    later = (f"Measured {run} This run gave {', '.join(cases)}." for run, cases in runs.items())
    return [*whole, *(textwrap.fill(paragraph, 100, break_on_hyphens=False) for paragraph in later)]


def _section(stem: str, results: Results) -> tuple[list[str], dict[str, str]]:
    """Return one run's paragraphs, and the charts that they show."""
    report, machine, rows = FAMILIES[results["family"]], results["machine"], results["rows"]
    if wrong := [row["case"] for row in rows if not row["correct"]]:
        raise ValueError(f"{stem}.json has wrong results in {', '.join(wrong)}; run it again")

    title = f"{report.TITLE} on {machine['gpu'] or 'the CPU'}"
    paragraphs = [f"## {title}", *_provenance(results)]
    charts = {}
    chart = report.chart([row for row in rows if row["shape"]["device"] == "cuda"])
    if chart.cases:
        name = f"performance-{stem}.svg"
        charts[name] = draw(title, chart)
        paragraphs.append(f"![{chart.description}]({name})")
    return [*paragraphs, *report.summary(rows), *report.details(rows)], charts


def render(results_folder: Path) -> dict[str, str]:
    """Return the text of the page and of each chart, by file name."""
    paragraphs = [_INTRODUCTION]
    files: dict[str, str] = {}
    runs = load_complete(results_folder)
    _limits.add_rates(runs.values())
    standings: dict[str, list[Standing]] = {}
    for stem, results in runs.items():
        section, charts = _section(stem, results)
        paragraphs += section
        files |= charts
        its = FAMILIES[results["family"]].standings(results["rows"])
        standings.setdefault(results["machine"]["gpu"] or "the CPU", []).extend(its)
    rankings = [paragraph for each in standings.items() for paragraph in ranking(*each)]
    profiles = [file.read_text(encoding="utf-8").strip() for file in results_folder.glob("profiles.md")]
    paragraphs[1:1] = [*rankings, *profiles]
    measured = {results["family"] for results in runs.values()}
    reports = [report for family, report in FAMILIES.items() if family in measured]
    commands = _COMMANDS.format("\n".join(report.COMMANDS for report in reports))
    paragraphs += [_METHOD, _limits.METHOD, *(report.METHOD for report in reports), commands]
    return {"performance.md": "\n\n".join(paragraphs) + "\n", **files}


def write_page() -> list[Path]:
    """Rewrite the page and its charts under the current folder, and return their paths."""
    if not RESULTS_FOLDER.is_dir():
        raise FileNotFoundError(f"there is no {RESULTS_FOLDER} here; run this at the top of the repository")
    files = {_DOCS_FOLDER / name: text for name, text in render(RESULTS_FOLDER).items()}
    _DOCS_FOLDER.mkdir(exist_ok=True)
    for path, text in files.items():
        path.write_text(text, encoding="utf-8")
    return list(files)
