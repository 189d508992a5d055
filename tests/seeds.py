"""Seeded random cases: a sample on the CPU, and thousands on a GPU."""

import pytest
import torch


def seeds(**counts):
    """Gives a test its `backend` and `seed`, with so many seeds for each back end."""

    def cases(name, count):
        marks = [pytest.mark.seeded, *([] if name == "cpu" else [pytest.mark.gpu])]
        collected = count if name == "cpu" or torch.cuda.is_available() else 1  # skipping takes time too
        return [pytest.param(name, seed, marks=marks, id=f"{name}-seed{seed}") for seed in range(collected)]

    everything = [case for name, count in counts.items() for case in cases(name.replace("_", "-"), count)]
    return pytest.mark.parametrize(("backend", "seed"), everything, indirect=["backend"])
