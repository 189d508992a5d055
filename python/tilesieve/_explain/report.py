"""A plan in words and numbers."""

from tilesieve._explain.plan import KernelPlan, Plan
from tilesieve._problems.grid import spell_extents
from tilesieve._table import table


def _tile(kernel: KernelPlan) -> str:
    if not kernel.keys:
        return f"{kernel.queries} in {spell_extents(kernel.query_box)} by a run"
    if not kernel.queries:
        return f"a run by {kernel.keys} in {spell_extents(kernel.key_box)}"
    query_box, key_box = kernel.query_box or [kernel.queries], kernel.key_box or [kernel.keys]
    return f"{spell_extents(query_box)} by {spell_extents(key_box)}"


def _speed_up(plan: Plan, pairs: int) -> str:
    return f"{plan.queries * plan.keys / pairs:.2f}x"


def kernel_table(plan: Plan, *, backward: bool = True) -> list[str]:
    heading = ["pass", "back end", "queries by keys", "full", "partial", "skipped", "bound", "kernel"]
    rows = [
        [
            "or" if kernel.alternative else "backward" if kernel.backward else "forward",
            kernel.backend,
            _tile(kernel),
            f"{kernel.full:,}",
            f"{kernel.partial:,}",
            f"{kernel.skipped:,}" if kernel.queries and kernel.keys else "-",
            _speed_up(plan, kernel.multiplied),
            kernel.name or "-",
        ]
        for kernel in plan.kernels
        if backward or not kernel.backward
    ]
    return table([heading, *rows], "<<<>>>><")


def summary(plan: Plan) -> list[str]:
    visible, pairs = sum(plan.visible), plan.queries * plan.keys
    return [
        f"{visible:,} of a head's {pairs:,} pairs are visible: {100 * visible / pairs:.3g}%.",
        f"Over dense attention the ideal speed-up is {_speed_up(plan, visible)}. "
        f"The forward pass's tiles bound it at {_speed_up(plan, plan.kernels[0].multiplied)}.",
    ]
