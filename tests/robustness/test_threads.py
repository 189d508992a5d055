"""Several threads at once, from a process's very first call on."""

import re
from collections import Counter
from functools import partial

import pytest

from robustness.processes import run_in_new_process
from robustness.together import together
from robustness.workloads import FAMILIES, each_family, make
from tilesieve._kernels import KernelSpec, compile_kernel
from tilesieve.nn import Workspace


def run_together(workloads, repeats):
    def repeat(workload):
        return [workload.run() for _ in range(repeats)]

    for workload, results in zip(
        workloads, together([partial(repeat, each) for each in workloads]), strict=True
    ):
        for each in results[:: max(repeats - 1, 1)]:
            workload.check(each)


@each_family
def test_threads_share_an_operator_and_a_workspace(device, family):
    workspace = Workspace()
    run_together([make(family, device, seed, workspace=workspace) for seed in range(3)], repeats=8)


def test_every_family_at_once(device):
    workspace = Workspace()
    run_together([make(family, device, workspace=workspace) for family in FAMILIES], repeats=8)


def test_threads_race_to_import_the_package():
    run_in_new_process("from robustness.first_imports import race; race()")


def test_threads_that_need_one_kernel_compile_it_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TILESIEVE_CACHE_DIR", str(tmp_path))
    spec = KernelSpec("fill", "__global__ void fill(int* out) { *out = 7; }", "fill")
    compilations = together(6 * [partial(compile_kernel, spec, "sm_80")])
    assert sorted(each.from_cache for each in compilations) == [False, *5 * [True]]
    assert len({each.cubin for each in compilations}) == 1


def race_to_compile():
    """Forward only: one thread of autograd's would run all backward passes."""
    run_together([make(family, "cuda", backward=False) for family in 2 * FAMILIES], repeats=1)


@pytest.mark.gpu
def test_threads_race_to_compile_and_load_their_first_kernels(tmp_path):
    code = "from robustness.test_threads import race_to_compile; race_to_compile()"
    log = run_in_new_process(code, TILESIEVE_CACHE_DIR=str(tmp_path), TILESIEVE_COMPILE_LOG="1")
    compiled = Counter(re.findall(r"tilesieve: (\S+) for \w+ compiled", log))
    assert len(compiled) >= len(FAMILIES)
    assert set(compiled.values()) == {1}
