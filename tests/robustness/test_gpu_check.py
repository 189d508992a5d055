"""How `make gpu-check` judges the sanitizers' runs, as far as that shows without a GPU."""

import re

import pytest

from tilesieve._kernels import compile_kernel, kernel_specs
from tools import gpu_check, kernel_coverage, planted_faults, sanitizers
from tools.environment import ROOT


def listed(architecture):
    return {kernel_coverage.kernel_of(spec.name, spec.entry) for spec in kernel_specs(architecture)}


def test_every_kernel_in_the_sources_is_required_on_hopper_and_has_a_family():
    sources = "".join(file.read_text() for file in (ROOT / "kernels").rglob("*.cuh"))
    functions = re.findall(r"__global__ void.*?(\w+)\(const [^()]*\) \{", sources, re.DOTALL)
    assert len(functions) == sources.count("__global__")
    kernels = listed("sm_90a")
    assert set(functions) - {kernel.function for kernel in kernels} == {"sm100_product"}
    assert set(map(kernel_coverage.family_of, kernels)) <= set(gpu_check.chosen_families(""))


def test_only_a_kernel_that_was_loaded_counts_as_reached(monkeypatch, capfd):
    for name, value in kernel_coverage.RECORDING.items():
        monkeypatch.setenv(name, value)
    specs = [spec for spec in kernel_specs("sm_90a") if spec.name in ("mask_expand", "moe_plan_rows")]
    for spec in specs:
        compile_kernel(spec, "sm_90a")
    kernels = listed("sm_90a")
    reached = kernels - set(kernel_coverage.unreached(kernels, capfd.readouterr().err))
    assert reached == {("mask_expand", "expand_pairs"), ("moe_plan_rows", "plan_rows")}


def reports(*kernels, total=None):
    lines = ["COMPUTE-SANITIZER"]
    for kernel in kernels:
        lines += [
            "Uninitialized __global__ memory read of size 16 bytes",
            f"    at {kernel}+0x1d0",
            "    by thread (3,0,0) in block (0,0,0)",
            "",
        ]
    lines += [] if total is None else [f"ERROR SUMMARY: {total} errors"]
    return sanitizers.read_findings("".join(f"========= {line}\n" for line in lines))


PRODUCT = "_ZN9tilesieve3moe12sm80_productIXtlNS0_9TileShapeEEEEEvNS0_13ProductParamsE"
COMBINE = "_ZN9tilesieve3moe7combineILi2EEEvNS0_13CombineParamsE"


def test_only_the_expected_reports_are_excused():
    findings = reports(*9 * [PRODUCT], total=9)
    assert findings.are_excused("initcheck")
    assert findings.digest.count("Uninitialized") == 3
    assert not findings.are_excused("memcheck")
    assert reports("_ZN3cub17DeviceSelectSweepEv", total=1).are_excused("initcheck")
    assert not reports(PRODUCT, COMBINE, total=2).are_excused("initcheck")
    assert not reports(PRODUCT, total=2).are_excused("initcheck")  # one was never printed
    assert not reports(PRODUCT).are_excused("initcheck")  # the run was cut short


@pytest.mark.parametrize("tool", sanitizers.TOOLS)
def test_the_planted_faults_compile(tool):
    assert planted_faults.KERNEL.encode() in planted_faults.cubin(tool, "sm_90a")


def test_folders_that_no_family_owns_run_with_each():
    folders = {file.parent.name for file in gpu_check.files_of(["norm"])}
    assert {"norm", "robustness"} <= folders
    assert not {"attention", "paddle_front"} & folders


def test_steps_are_chosen_by_name():
    assert gpu_check.chosen_steps(["tests", "sanitizers"]) == {"tests", *sanitizers.TOOLS}
    assert gpu_check.chosen_steps([]) == {"tests", "random", "bench", *sanitizers.TOOLS}
    with pytest.raises(SystemExit, match="STEPS has 'benchmark'"):
        gpu_check.chosen_steps(["benchmark"])
