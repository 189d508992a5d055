"""A forked child can use the CPU and the GPU, whether its parent only imported us or ran on the CPU."""

from robustness.processes import run_in_new_process


def test_a_child_uses_every_family(device):
    run_in_new_process(f"from robustness.forks import *; fork_after_import_and_cpu_use({device!r})")
