"""What the tests of every family's benchmark share."""

import json

from tilesieve.bench import _machine


def run_without_a_gpu(monkeypatch, folder):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(_machine, "usable_gpu", lambda: None)


def use_cases(monkeypatch, run, *cases):
    """`run` is the family's module of that name."""
    monkeypatch.setattr(run, "cases", lambda: {case.name: case for case in cases})


def rows(path):
    return {row["case"]: row for row in json.loads(path.read_text())["rows"]}
